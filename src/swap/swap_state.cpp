#include "swap/swap_state.hpp"

#include "memory/device_allocation.hpp"
#include "system/process.hpp"
#include "system/progress_hook.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <thread>
#include <utility>

namespace ferry::detail {
namespace {

/// As of `cudaMalloc`. Sizes are rounded to it too.
constexpr std::size_t least_alignment = 256;

/// The pool that this thread has locked, whose memory its own copies may touch at any time.
thread_local const swap_state* locked_pool = nullptr;

std::size_t bytes_in(const range_map& ranges) {
  std::size_t total = 0;
  for (const auto& [address, bytes] : ranges) {
    total += bytes;
  }
  return total;
}

/// Locks a second pool. Only one thread at a time does, so there is no order to keep, but a
/// blocking lock would make ThreadSanitizer report each pair that evict each other as a deadlock.
std::unique_lock<std::mutex> lock_second_pool(std::mutex& mutex) {
  while (!mutex.try_lock()) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return {mutex, std::adopt_lock};
}

[[noreturn]] void refuse_swap_in_capture() {
  throw invalid_argument(
      "ferry::swap_pool: a stream is being captured, and a graph can hold neither a swap nor a "
      "lease; do this before the capture, and around each launch of the graph");
}

void require_no_visible_capture(backend& gpu) {
  if (any_capture_visible(gpu)) {
    refuse_swap_in_capture();
  }
}

}  // namespace

/// What the pools of one device share.
struct swap_state::device_pools {
  explicit device_pools(dma_backend& gpu) : uploads(true, gpu) {}

  /// Those of the current device.
  static std::shared_ptr<device_pools> get(const context& home) {
    static auto* const guard = new std::mutex();
    static auto* const by_device = new std::map<int, std::weak_ptr<device_pools>>();
    const std::scoped_lock lock(*guard);
    std::weak_ptr<device_pools>& known = (*by_device)[home.device()];
    std::shared_ptr<device_pools> found = known.lock();
    if (found == nullptr || found->uploads.home() != home) {
      known = found = std::make_shared<device_pools>(home.gpu());
    }
    return found;
  }

  std::mutex mutex;
  std::vector<std::weak_ptr<swap_state>> evictable;
  /// With one stream, the pool that was asked for first has the whole link, and arrives first.
  owned_stream uploads;
  std::atomic<std::uint64_t> uses = 0;
};

/// Locks a pool, and makes its device current.
class swap_state::access {
 public:
  explicit access(swap_state& pool)
      : scope_(living_device(pool.home_), pool.gpu_),
        pool_(pool),
        lock_(locked_pool == nullptr ? std::unique_lock(pool.mutex_)
                                     : lock_second_pool(pool.mutex_)),
        outer_(std::exchange(locked_pool, &pool)) {}
  access(const access&) = delete;
  access& operator=(const access&) = delete;
  ~access() { locked_pool = outer_; }

  /// Gains the right to take GPU memory. The pool may change meanwhile.
  void lock_neighbours() {
    lock_.unlock();
    neighbours_ = std::unique_lock(pool_.neighbours_->mutex);
    lock_.lock();
  }

  /// The same, if the pool is on the host.
  void prepare_arrival() {
    if (pool_.place_ == place::host) {
      lock_neighbours();
    }
  }

 private:
  static int living_device(const context& home) {
    if (!home.exists()) {
      throw error("ferry::swap_pool: the pool's device has been reset; make a new pool");
    }
    return home.device();
  }

  // A hook may wait for Python's lock, whose holder may be freeing memory of this pool.
  progress_hook::suspended hooks_;
  device_scope scope_;
  swap_state& pool_;
  std::unique_lock<std::mutex> neighbours_;
  std::unique_lock<std::mutex> lock_;
  const swap_state* outer_;
};

std::shared_ptr<swap_state> swap_state::make(const swap_options& options, backend& gpu,
                                             host_copy::room_query host_room) {
  const device_scope scope(options.device ? options.device->get() : gpu.current_device(), gpu);
  auto made = std::make_shared<swap_state>(options, gpu, std::move(host_room));
  if (options.evictable) {
    const std::scoped_lock lock(made->neighbours_->mutex);
    std::erase_if(made->neighbours_->evictable, [](const auto& each) { return each.expired(); });
    made->neighbours_->evictable.push_back(made);
  }
  return made;
}

swap_state::swap_state(const swap_options& options, backend& gpu, host_copy::room_query host_room)
    : gpu_(gpu),
      evictable_(options.evictable),
      discards_(options.discard),
      neighbours_(device_pools::get(home_)),
      copy_(gpu_, std::move(host_room)) {}

swap_state::~swap_state() {
  if (memory_.mapped_bytes() != 0) {
    home_.release_if_alive([this] { wait_for_all_work(gpu_); });
  }
}

void swap_state::note_use(const void* address) {
  if (locked_pool == this) {
    return;
  }
  if (leases_ == 0) {
    used_without_lease_ = true;
  }
  if (is_swapped_out()) {
    throw invalid_argument(fmt::format(
        "ferry: the memory at {} is in a swap pool that is swapped out; swap the pool in, or hold "
        "a lease on it",
        address));
  }
}

void swap_state::trim() {
  if (home_.exists()) {
    const access locked(*this);
    if (place_ == place::gpu) {
      finish_uploads();
      copy_.forget();
    }
  }
}

void* swap_state::allocate(std::size_t bytes, cudaStream_t /*stream*/) {
  if (const int device = gpu_.current_device(); device != home_.device()) {
    throw invalid_argument(fmt::format(
        "ferry::swap_pool: the pool is on device {}, and cannot allocate for device {}; make a "
        "pool for each",
        home_.device(), device));
  }
  return allocate_aligned(bytes, least_alignment);
}

void* swap_state::allocate_aligned(std::size_t bytes, std::size_t alignment) {
  if (!std::has_single_bit(alignment) || alignment > memory_.page_bytes()) {
    throw invalid_argument(
        fmt::format("ferry::swap_pool: an alignment must be a power of two up to {}, and {} is not",
                    memory_.page_bytes(), alignment));
  }
  if (bytes == 0) {
    return nullptr;
  }
  access locked(*this);
  if (bytes > gpu_.properties(home_.device()).memory_bytes) {
    refuse_gpu_memory("allocate", bytes);
  }
  locked.lock_neighbours();
  if (is_swapped_out()) {
    if (!evictable_) {
      throw invalid_argument(
          "ferry::swap_pool: cannot allocate from a pool that is swapped out; swap it in first");
    }
    arrive_and_wait();
  }
  bytes = round_up(bytes, least_alignment);
  std::byte* data = memory_.take(bytes, std::max(alignment, least_alignment));
  try {
    range_map missing = memory_.missing(data, bytes);
    make_room(missing);
    try {
      for (const auto& [address, size] : missing) {
        map(address, size);
      }
    } catch (const out_of_memory&) {
      memory_.give_back(std::exchange(data, nullptr));
      refuse_gpu_memory("allocate", bytes);
    }
    if (!discards_) {
      copy_.add(data, bytes);
    }
    add_swappable({shared_from_this(), data, bytes});
  } catch (...) {
    if (data != nullptr) {
      copy_.remove(data, bytes);
      ignore_errors([&] { memory_.give_back(data); });
    }
    throw;
  }
  used_without_lease_ = used_without_lease_ || leases_ == 0;
  last_use_ = ++neighbours_->uses;
  return data;
}

void swap_state::deallocate(void* data, std::size_t /*bytes*/, cudaStream_t stream) noexcept {
  if (data == nullptr || cuda_unavailable()) {
    return;
  }
  // The allocation may be the pool's last owner.
  const std::shared_ptr<swap_state> self = weak_from_this().lock();
  remove_swappable(data);
  bool unused = place_ == place::host;
  home_.release_if_alive([&] {
    // What a graph has captured stays in the pool, since it may be launched at any time.
    if (!unused && !(stream == nullptr ? any_capture_visible(gpu_) : gpu_.is_capturing(stream))) {
      stream == nullptr ? wait_for_all_work(gpu_) : gpu_.synchronize(stream);
      unused = true;
    }
  });
  if (!unused) {
    return;
  }
  ignore_errors_and_retry([&] {
    const access locked(*this);
    finish_uploads();
    const auto found = memory_.allocations().find(static_cast<std::byte*>(data));
    if (found != memory_.allocations().end()) {
      copy_.remove(found->first, found->second);
      memory_.give_back(found->first);
    }
  });
}

void swap_state::swap_out() {
  const access locked(*this);
  if (const int leases = leases_; leases != 0) {
    throw invalid_argument(fmt::format(
        "ferry::swap_pool: cannot swap out a pool that has {} lease{}; destroy every lease first",
        leases, leases == 1 ? "" : "s"));
  }
  store(false);
  memory_.unmap_all();
}

void swap_state::swap_in() {
  access locked(*this);
  locked.prepare_arrival();
  arrive_and_wait();
  used_without_lease_ = true;
}

void swap_state::prefetch() {
  access locked(*this);
  locked.prepare_arrival();
  start_arrival();
}

void swap_state::begin_lease(cudaStream_t stream) {
  access locked(*this);
  if (gpu_.is_capturing(stream)) {
    refuse_swap_in_capture();
  }
  // While one thread looks for pools to evict, the others must not take them.
  evictable_ ? locked.lock_neighbours() : locked.prepare_arrival();
  start_arrival();
  if (arrival_ != nullptr) {
    gpu_.wait(stream, arrival_->get());
  }
  place_ = place::gpu;
  ++leases_;
}

void swap_state::end_lease(cudaStream_t stream) noexcept {
  if (cuda_unavailable()) {
    return;
  }
  const bool recorded = stream != nullptr && ignore_errors([&] {
                          const access locked(*this);
                          last_use_ = ++neighbours_->uses;
                          lease_ends_.push_back(fence::after(stream, gpu_));
                          if (!lease_ends_.back().can_poll()) {
                            lease_ends_.pop_back();
                            used_without_lease_ = true;
                          }
                          while (!lease_ends_.empty() && lease_ends_.front().passes_within({})) {
                            lease_ends_.pop_front();
                          }
                        });
  if (!recorded) {
    used_without_lease_ = true;
  }
  --leases_;
}

swap_stats swap_state::stats() {
  const access locked(*this);
  return {memory_.allocated_bytes(), memory_.mapped_bytes(), copy_.stored_bytes()};
}

void swap_state::start_arrival() {
  last_use_ = ++neighbours_->uses;
  if (place_ != place::host) {
    return;
  }
  require_no_visible_capture(gpu_);
  range_map missing = memory_.all_missing();
  const std::size_t bytes = bytes_in(missing);
  try {
    make_room(missing);
  } catch (...) {
    ignore_errors_and_retry([&] { memory_.unmap_all(); });
    throw;
  }
  cudaStream_t stream = neighbours_->uploads.get();
  auto next = missing.begin();
  const auto map_up_to = [&](const std::byte* end) {
    for (; next != missing.end() && next->first < end; ++next) {
      map(next->first, next->second);
    }
  };
  const auto undo = [&] {
    for (const transfer& each : uploads_) {
      ignore_errors([&] { each.wait(); });
    }
    uploads_.clear();
    ignore_errors_and_retry([&] {
      gpu_.synchronize(stream);
      memory_.unmap_all();
    });
  };
  try {
    if (discards_) {
      for (const auto& [data, size] : memory_.allocations()) {
        map_up_to(data + size);
        constexpr std::array<std::byte, 16> zeros{};
        gpu_.fill(data, {.run = static_cast<std::ptrdiff_t>(size)}, zeros, stream);
      }
    } else {
      copy_.upload(stream, map_up_to, uploads_);
    }
    arrival_ = record_event(stream, gpu_);
  } catch (const out_of_memory&) {
    undo();
    if (next == missing.end()) {
      throw;
    }
    refuse_gpu_memory("swap in", bytes);
  } catch (...) {
    undo();
    throw;
  }
  place_ = place::arriving;
}

void swap_state::finish_uploads() {
  if (arrival_ == nullptr) {
    return;
  }
  gpu_.synchronize(arrival_->get());
  while (!uploads_.empty()) {
    const transfer last = std::move(uploads_.back());
    uploads_.pop_back();
    last.wait();
  }
  arrival_.reset();
}

void swap_state::arrive_and_wait() {
  start_arrival();
  finish_uploads();
  place_ = place::gpu;
}

void swap_state::store(bool evicted) {
  if (place_ != place::host) {
    require_no_visible_capture(gpu_);
    // From here on, other threads' copies are refused.
    const place before = place_.exchange(place::arriving);
    try {
      finish_uploads();
      // Nobody has been let at a pool that was still arriving, so its host copy is good.
      if (before == place::gpu) {
        wait_for_users(evicted);
        copy_.update();
      }
    } catch (...) {
      place_ = before;
      throw;
    }
    place_ = place::host;
  }
}

void swap_state::wait_for_users(bool only_leases) {
  if (!only_leases || used_without_lease_) {
    wait_for_all_work(gpu_);
  }
  for (const fence& end : lease_ends_) {
    end.wait();
  }
  lease_ends_.clear();
  used_without_lease_ = false;
}

void swap_state::make_room(range_map& missing) {
  const std::size_t bytes = bytes_in(missing);
  if (bytes == 0 || neighbours_->evictable.empty() || any_capture_visible(gpu_)) {
    return;
  }
  // What ferry's stream-ordered pool has idle serves as scratch memory, or else is given up.
  const auto available = [this] {
    const pool_usage ordered = gpu_.ordered_pool_usage(home_.device());
    return gpu_.free_device_bytes() + ordered.reserved - std::min(ordered.reserved, ordered.in_use);
  };
  const std::size_t wanted = bytes + host_copy::scratch_bytes();
  std::size_t room = available();
  if (room >= wanted) {
    return;
  }
  std::multimap<std::uint64_t, std::shared_ptr<swap_state>> oldest_first;
  std::size_t attainable = room;
  for (const std::weak_ptr<swap_state>& each : neighbours_->evictable) {
    if (const auto other = each.lock(); other != nullptr && other.get() != this) {
      const std::unique_lock lock = lock_second_pool(other->mutex_);
      if (other->leases_ == 0 && other->memory_.mapped_bytes() != 0) {
        attainable += other->memory_.mapped_bytes();
        oldest_first.emplace(other->last_use_, other);
      }
    }
  }
  if (attainable < bytes) {
    return;
  }
  // The driver clears freed memory before it maps that again, which waits for the uploads that are
  // queued and then leaves the link idle. So memory goes straight from one pool to the other where
  // the sizes match. Otherwise room is made for the next two pools too, if plenty of others stay.
  std::size_t spare = std::min(2 * bytes, (attainable - std::min(attainable, wanted)) / 2);
  for (const auto& [last_use, other] : oldest_first) {
    const access locked(*other);
    if (room >= bytes_in(missing) + host_copy::scratch_bytes()) {
      if (missing.empty() || other->memory_.mapped_bytes() > spare) {
        break;
      }
      spare -= other->memory_.mapped_bytes();
    }
    other->store(true);
    memory_.map_from(other->memory_, missing);
    other->memory_.unmap_all();
    room = available();
  }
}

void swap_state::map(std::byte* address, std::size_t bytes) {
  with_room_for(bytes, [&] { memory_.map(address, bytes); }, gpu_);
}

void swap_state::refuse_gpu_memory(const char* verb, std::size_t bytes) {
  throw out_of_memory(fmt::format(
      "ferry::swap_pool: cannot {} {} ({} bytes): device {} has {} of its {} free; the pool is "
      "unchanged, so free some, end other leases or swap other pools out, and try again",
      verb, format_byte_size(bytes), bytes, home_.device(),
      format_byte_size(gpu_.free_device_bytes()),
      format_byte_size(gpu_.properties(home_.device()).memory_bytes)));
}

}  // namespace ferry::detail
