#include "engine/staged_transfer.hpp"

#include "engine/stream_set.hpp"
#include "memory/staging_ring.hpp"
#include "memory/workers.hpp"
#include "system/backoff.hpp"
#include "system/pages.hpp"
#include "system/progress_hook.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <span>
#include <utility>
#include <vector>

namespace ferry::detail {
namespace {

std::ptrdiff_t power_of_two_within(std::ptrdiff_t value, std::ptrdiff_t low, std::ptrdiff_t high) {
  return static_cast<std::ptrdiff_t>(
      std::bit_floor(static_cast<std::size_t>(std::clamp(value, low, high))));
}

/// What stays the same for the whole of a staged copy.
struct staged_copy {
  direction way;
  const host_packer& host;
  const device_packer& device;
  dma_backend& gpu;
  const tuning& limits;
  worker_pool& workers = workers_for(gpu.current_device(), gpu);
  int available_threads = std::min(workers.threads(), limits.max_staging_threads);

  /// Whether the CPU leaves the middle of an upload in its cache for DMA to read.
  [[nodiscard]] bool packs_into_cache(std::ptrdiff_t bytes, int threads) const {
    return way == direction::up && bytes >= limits.smallest_cached_upload &&
           threads >= limits.fewest_threads_for_cached_upload;
  }
};

/// Moves one range of the packed bytes through one window of the ring.
///
/// The range is cut into tasks, and task `n` uses slot `n % slots` of the window. Any thread may
/// pack or unpack a task. The caller queues one DMA for several neighbouring tasks. A slot passes
/// to its next task once both the CPU and the DMA have finished with the one before.
class staged_transfer : staged_copy {
 public:
  staged_transfer(const staged_copy& copy, byte_range range, std::span<std::byte> window,
                  std::ptrdiff_t largest_task)
      : staged_copy(copy),
        range_(range),
        window_(window.data()),
        threads_(static_cast<int>(
            std::clamp<std::ptrdiff_t>(range.count / limits.bytes_per_thread, 1,
                                       std::min(available_threads, host.max_threads())))),
        task_bytes_(
            power_of_two_within(range.count / threads_ / 4, limits.smallest_task, largest_task)),
        tasks_(tasks_in(range.count)),
        slots_(std::min(tasks_, window.size() / static_cast<std::size_t>(task_bytes_))),
        largest_dma_(std::clamp<std::size_t>(tasks_ == slots_ ? slots_ : slots_ / 4, 1,
                                             tasks_in(limits.largest_dma))),
        smallest_dma_(std::min(tasks_in(limits.smallest_dma), largest_dma_)),
        last_task_in_slot_(slots_) {}

  void run() {
    task_queue queue([this](std::size_t task) { run_task(task); });
    worker_pool::shared_job job(workers, queue, threads_);
    for (backoff wait; cpu_done_ < tasks_ || dma_done_ < tasks_;) {
      queue.rethrow_failure();
      progress_hook::poll();
      const std::size_t before = cpu_done_ + dma_queued_ + dma_done_;
      count_finished_work();
      queue.release(way == direction::up ? std::min(tasks_, dma_done_ + slots_) : dma_done_);
      for (std::size_t count = 0; (count = next_dma()) != 0;) {
        queue_dma(count);
      }
      if (job.work() || cpu_done_ + dma_queued_ + dma_done_ != before) {
        wait.reset();
      } else {
        wait.pause();
      }
    }
    streams_.mark_idle();
  }

 private:
  [[nodiscard]] std::size_t tasks_in(std::ptrdiff_t bytes) const {
    return static_cast<std::size_t>(divide_up(bytes, task_bytes_));
  }

  [[nodiscard]] stores stores_for(std::size_t task) const {
    if (way == direction::down) {
      return range_.count < limits.smallest_streamed_destination ? stores::cached
                                                                 : stores::streaming;
    }
    const std::ptrdiff_t offset = static_cast<std::ptrdiff_t>(task) * task_bytes_;
    const bool cached = packs_into_cache(range_.count, threads_) &&
                        offset >= limits.streamed_head &&
                        range_.count - offset > limits.streamed_tail;
    return cached ? stores::demoted : stores::streaming;
  }

  [[nodiscard]] byte_range bytes_of(std::size_t first_task, std::size_t count) const {
    const std::ptrdiff_t offset = static_cast<std::ptrdiff_t>(first_task) * task_bytes_;
    return {range_.first + offset,
            std::min(static_cast<std::ptrdiff_t>(count) * task_bytes_, range_.count - offset)};
  }

  [[nodiscard]] std::byte* slot_of(std::size_t task) const {
    return window_ + static_cast<std::ptrdiff_t>(task % slots_) * task_bytes_;
  }

  void run_task(std::size_t task) {
    host.move(bytes_of(task, 1), slot_of(task), stores_for(task));
    store_fence();
    last_task_in_slot_[task % slots_].store(task + 1, std::memory_order_release);
  }

  void count_finished_work() {
    for (; events_passed_ < events_recorded_ && gpu.done(streams_.event(events_passed_));
         ++events_passed_) {
      dma_done_ = tasks_at_event_[events_passed_ % stream_set::event_count];
    }
    while (cpu_done_ < tasks_ && last_task_in_slot_[cpu_done_ % slots_].load(
                                     std::memory_order_acquire) == cpu_done_ + 1) {
      ++cpu_done_;
    }
  }

  /// How many tasks the next DMA should take, or 0 if it should wait.
  [[nodiscard]] std::size_t next_dma() const {
    const std::size_t in_flight = events_recorded_ - events_passed_;
    if (in_flight >= static_cast<std::size_t>(limits.dmas_in_flight)) {
      return 0;
    }
    const bool up = way == direction::up;
    const std::size_t left = tasks_ - dma_queued_;
    const std::size_t ready = cpu_done_ + (up ? 0 : slots_) - dma_queued_;
    // The CPU idles during a download's first DMA, and the link after its last, so both are small.
    const std::size_t ideal =
        up ? largest_dma_
           : std::clamp(std::min(dma_queued_, left / 3), smallest_dma_, largest_dma_);
    const std::size_t most = std::min({ideal, left, slots_ - dma_queued_ % slots_});
    // Each DMA has a fixed cost, so a small one is worth it only on an idle link, and only if
    // other threads pack while the caller queues it.
    const std::size_t least =
        up && available_threads <= 2
            ? std::max(smallest_dma_, std::min(left / 4, tasks_in(limits.dma_with_few_threads)))
            : (in_flight == 0 ? 0 : smallest_dma_);
    return ready >= std::min(most, least) ? std::min(ready, most) : 0;
  }

  void queue_dma(std::size_t count) {
    const byte_range range = bytes_of(dma_queued_, count);
    std::byte* pinned = slot_of(dma_queued_);
    // With two streams, one range's packing kernel overlaps the next range's DMA.
    cudaStream_t stream = streams_.stream(device.uses_dma_only() ? 0 : events_recorded_);
    if (device.uses_dma_only()) {
      device.enqueue(range, pinned, stream);
    } else {
      const auto bytes = static_cast<std::size_t>(range.count);
      std::byte* scratch =
          streams_.scratch(events_recorded_, largest_dma_ * static_cast<std::size_t>(task_bytes_));
      if (way == direction::up) {
        gpu.copy(pinned, scratch, bytes, stream);
      }
      device.enqueue(range, scratch, stream);
      if (way == direction::down) {
        gpu.copy(scratch, pinned, bytes, stream);
      }
    }
    gpu.record(streams_.event(events_recorded_), stream);
    dma_queued_ += count;
    tasks_at_event_[events_recorded_++ % stream_set::event_count] = dma_queued_;
  }

  byte_range range_;
  std::byte* window_;
  int threads_;
  std::ptrdiff_t task_bytes_;
  std::size_t tasks_;
  std::size_t slots_;
  /// These two count tasks.
  std::size_t largest_dma_;
  std::size_t smallest_dma_;

  /// For each slot, 1 plus the last task that the CPU has finished in it.
  std::vector<std::atomic<std::size_t>> last_task_in_slot_;

  // Only the caller uses the rest. Every task below one of the first three counts has got that far.
  alignas(64) std::size_t cpu_done_ = 0;
  std::size_t dma_queued_ = 0;
  std::size_t dma_done_ = 0;
  std::size_t events_recorded_ = 0;
  std::size_t events_passed_ = 0;
  std::array<std::size_t, stream_set::event_count> tasks_at_event_{};
  stream_set streams_{gpu};
};

}  // namespace

void run_staged(direction way, const host_packer& host, const device_packer& device,
                std::ptrdiff_t bytes, dma_backend& gpu, const tuning& limits) {
  const staged_copy copy{way, host, device, gpu, limits};
  const bool warm =
      way == direction::up && bytes >= limits.smallest_cached_upload && demotes_stores();
  const bool demoted = demotes_stores() && host.chooses_stores() &&
                       copy.packs_into_cache(bytes, copy.available_threads);
  const auto [max_window, largest_task] =
      way == direction::down ? std::pair(limits.download_window, limits.largest_task)
      : demoted              ? std::pair(limits.demoted_window, limits.largest_demoted_task)
                             : std::pair(limits.upload_window, limits.largest_upload_task);
  // While the ring is full, ordinary memory takes its place, which the driver stages more slowly.
  page_mapping pageable_window;
  for (std::ptrdiff_t done = 0; done < bytes;) {
    const auto wanted =
        static_cast<std::size_t>(std::min(round_up(bytes - done, limits.largest_task), max_window));
    const std::optional<staging_window> pinned = staging_window::lease(wanted, warm, gpu);
    if (!pinned && pageable_window.data() == nullptr) {
      pageable_window = page_mapping(std::min(wanted, 4 * mib));
    }
    const std::span<std::byte> window =
        pinned ? std::span(pinned->data(), std::min(pinned->size(), wanted))
               : std::span(pageable_window.data(), pageable_window.size());
    // A copy that got a smaller window than it could use asks again after this many passes.
    constexpr std::ptrdiff_t passes_per_lease = 16;
    const bool satisfied = pinned && window.size() >= std::min(wanted, staging_window::largest());
    const std::ptrdiff_t count =
        satisfied ? bytes - done : std::min(bytes - done, passes_per_lease * std::ssize(window));
    staged_transfer(copy, {done, count}, window, largest_task).run();
    done += count;
  }
}

}  // namespace ferry::detail
