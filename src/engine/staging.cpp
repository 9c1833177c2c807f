#include "engine/staging.hpp"

#include "engine/cpu_copy.hpp"
#include "engine/lane.hpp"
#include "engine/slack.hpp"
#include "engine/tuning.hpp"
#include "memory/staging_ring.hpp"
#include "memory/workers.hpp"
#include "system/backoff.hpp"
#include "system/checkpoint.hpp"
#include "system/pages.hpp"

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

int threads_at_hand(const worker_pool& workers) {
  return std::min(workers.threads(), current_tuning().most_staging_threads);
}

/// Whether the CPU leaves the middle of an upload in its cache for DMA to read.
bool packs_into_cache(direction way, std::ptrdiff_t bytes, int threads) {
  const tuning& limits = current_tuning();
  return way == direction::up && bytes >= limits.smallest_cached_upload &&
         threads >= limits.fewest_threads_for_cached_upload;
}

/// Packs with streaming stores for an end that has none, at the cost of a second pass. Inlined, it
/// would add its scratch to the stack of every copy.
[[gnu::noinline]] void restream(const host_end& host, byte_range range, std::byte* wire) {
  constexpr std::ptrdiff_t scratch_bytes = 64 * kib;
  alignas(64) std::byte scratch[scratch_bytes];
  for (std::ptrdiff_t done = 0; done < range.count; done += scratch_bytes) {
    const std::ptrdiff_t count = std::min(scratch_bytes, range.count - done);
    host.move({range.first + done, count}, scratch, stores::cached);
    copy_piece({scratch, wire + done, count}, stores::streaming);
  }
}

/// One range of the wire on its way through one window.
///
/// The range is cut into tasks, and task `n` uses slot `n % slots` of the window. The CPU half of
/// a task runs on any thread. The caller sends runs of neighbouring tasks over the link. A slot
/// passes to its next task once both halves of the one before have ended.
class passage {
 public:
  passage(direction way, const host_end& host, const device_end& device, byte_range range,
          std::span<std::byte> window, std::ptrdiff_t largest_task, worker_pool& workers)
      : way_(way),
        host_(host),
        device_(device),
        range_(range),
        window_(window.data()),
        workers_(workers),
        threads_(static_cast<int>(
            std::clamp<std::ptrdiff_t>(range.count / limits_.bytes_per_thread, 1,
                                       std::min(threads_at_hand(workers), host.most_threads())))),
        short_of_threads_(way == direction::up && threads_at_hand(workers) <= 2),
        task_bytes_(
            power_of_two_within(range.count / threads_ / 4, limits_.smallest_task, largest_task)),
        tasks_(tasks_in(range.count)),
        slots_(std::min(tasks_, window.size() / static_cast<std::size_t>(task_bytes_))),
        longest_run_(std::clamp<std::size_t>(tasks_ == slots_ ? slots_ : slots_ / 4, 1,
                                             tasks_in(limits_.longest_run))),
        shortest_run_(std::min(tasks_in(limits_.shortest_run), longest_run_)),
        moved_in_slot_(slots_) {}

  void run() {
    task_queue queue([this](std::size_t task) { move_on_cpu(task); });
    worker_pool::offer shared(workers_, queue, threads_);
    for (backoff wait; moved_ < tasks_ || crossed_ < tasks_;) {
      queue.rethrow_failure();
      checkpoint::poll();
      const std::size_t before = moved_ + sent_ + crossed_;
      note_crossed_runs();
      note_moved_tasks();
      queue.release(way_ == direction::up ? std::min(tasks_, crossed_ + slots_) : crossed_);
      while (send_run()) {
      }
      const bool progressed = shared.work() || moved_ + sent_ + crossed_ != before;
      if (progressed) {
        wait.reset();
      } else {
        wait.pause();
      }
      if (may_restream_) {
        note_slack(progressed);
      }
    }
    lane_.mark_idle();
  }

 private:
  [[nodiscard]] std::size_t tasks_in(std::ptrdiff_t bytes) const {
    return static_cast<std::size_t>(divide_up(bytes, task_bytes_));
  }

  [[nodiscard]] stores stores_for(std::size_t task) const {
    if (way_ == direction::down) {
      return range_.count < limits_.smallest_streamed_destination ? stores::cached
                                                                  : stores::streaming;
    }
    const std::ptrdiff_t offset = static_cast<std::ptrdiff_t>(task) * task_bytes_;
    const bool cached = packs_into_cache(way_, range_.count, threads_) &&
                        offset >= limits_.streamed_head &&
                        range_.count - offset > limits_.streamed_tail;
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

  void move_on_cpu(std::size_t task) {
    if (restreams_.load(std::memory_order_relaxed)) {
      restream(host_, bytes_of(task, 1), slot_of(task));
    } else {
      host_.move(bytes_of(task, 1), slot_of(task), stores_for(task));
    }
    store_fence();
    moved_in_slot_[task % slots_].store(task + 1, std::memory_order_release);
  }

  void note_moved_tasks() {
    while (moved_ < tasks_ &&
           moved_in_slot_[moved_ % slots_].load(std::memory_order_acquire) == moved_ + 1) {
      ++moved_;
    }
  }

  /// The change is for good, since a mix of both ways is slower than either.
  void note_slack(bool progressed) {
    const bool waited_for_link = !progressed && moved_ - crossed_ > slots_ / 2;
    slack_.note(crossed_ / slots_, waited_for_link, slack_meter::clock::now());
    if (slack_.has_time_to_spare()) {
      restreams_.store(true, std::memory_order_relaxed);
      may_restream_ = false;
    }
  }

  void note_crossed_runs() {
    for (; runs_crossed_ < runs_sent_ && gpu_.done(lane_.event(runs_crossed_)); ++runs_crossed_) {
      crossed_ = run_ends_[runs_crossed_ % lane::event_count];
    }
  }

  /// How many tasks to send now, which may be none.
  [[nodiscard]] std::size_t next_run() const {
    const std::size_t in_flight = runs_sent_ - runs_crossed_;
    if (in_flight >= static_cast<std::size_t>(limits_.runs_in_flight)) {
      return 0;
    }
    const std::size_t left = tasks_ - sent_;
    const std::size_t ready = way_ == direction::up ? moved_ - sent_ : moved_ + slots_ - sent_;
    // The CPU idles during a download's first run, and the link after its last, so both are short.
    const std::size_t ideal =
        way_ == direction::up ? longest_run_
                              : std::clamp(std::min(sent_, left / 3), shortest_run_, longest_run_);
    const std::size_t most = std::min({ideal, left, slots_ - sent_ % slots_});
    if (short_of_threads_) {
      const std::size_t least =
          std::max(shortest_run_, std::min(left / 4, tasks_in(limits_.lone_run)));
      return ready >= std::min(most, least) ? std::min(ready, most) : 0;
    }
    // Each DMA has a fixed cost, so a short one is worth sending only to an idle link.
    const bool worth_sending = in_flight == 0 || ready >= std::min(most, shortest_run_);
    return worth_sending ? std::min(ready, most) : 0;
  }

  bool send_run() {
    const std::size_t count = next_run();
    if (count == 0) {
      return false;
    }
    const byte_range range = bytes_of(sent_, count);
    std::byte* wire = slot_of(sent_);
    const bool direct = device_.takes_any_wire();
    // With two streams, one run's kernel overlaps the next run's DMA.
    cudaStream_t stream = lane_.stream(direct ? 0 : runs_sent_);
    if (direct) {
      device_.enqueue(range, wire, stream);
    } else {
      const auto bytes = static_cast<std::size_t>(range.count);
      std::byte* scratch =
          lane_.scratch(runs_sent_, longest_run_ * static_cast<std::size_t>(task_bytes_));
      if (way_ == direction::up) {
        gpu_.copy(wire, scratch, bytes, stream);
      }
      device_.enqueue(range, scratch, stream);
      if (way_ == direction::down) {
        gpu_.copy(scratch, wire, bytes, stream);
      }
    }
    gpu_.record(lane_.event(runs_sent_), stream);
    sent_ += count;
    run_ends_[runs_sent_++ % lane::event_count] = sent_;
    return true;
  }

  backend& gpu_ = active_backend();
  const tuning& limits_ = current_tuning();
  direction way_;
  const host_end& host_;
  const device_end& device_;
  byte_range range_;
  std::byte* window_;
  worker_pool& workers_;

  int threads_;
  bool short_of_threads_;
  std::ptrdiff_t task_bytes_;
  std::size_t tasks_;
  std::size_t slots_;
  std::size_t longest_run_;
  std::size_t shortest_run_;

  /// One more than the last task whose CPU half has ended in each slot.
  std::vector<std::atomic<std::size_t>> moved_in_slot_;
  std::atomic<bool> restreams_ = false;

  // The rest is the caller's alone. Every task below each count has got that far.
  alignas(64) std::size_t moved_ = 0;
  std::size_t sent_ = 0;
  std::size_t crossed_ = 0;
  std::size_t runs_sent_ = 0;
  std::size_t runs_crossed_ = 0;
  std::array<std::size_t, lane::event_count> run_ends_{};
  lane lane_;
  bool may_restream_ = way_ == direction::up && !host_.chooses_stores() && streams_stores();
  slack_meter slack_{limits_.slack_to_restream, slack_meter::clock::now()};
};

}  // namespace

void stage(direction way, const host_end& host, const device_end& device, std::ptrdiff_t bytes) {
  const tuning& limits = current_tuning();
  worker_pool& workers = workers_for(active_backend().current_device());
  const bool warm =
      way == direction::up && bytes >= limits.smallest_cached_upload && demotes_stores();
  const bool demoted = demotes_stores() && host.chooses_stores() &&
                       packs_into_cache(way, bytes, threads_at_hand(workers));
  const auto [most_window, largest_task] =
      way == direction::down ? std::pair(limits.download_window, limits.largest_task)
      : demoted              ? std::pair(limits.demoted_window, limits.largest_demoted_task)
                             : std::pair(limits.upload_window, limits.largest_upload_task);
  // Stands in when the ring is full. The driver then stages it, more slowly.
  page_mapping pageable_window;
  for (std::ptrdiff_t done = 0; done < bytes;) {
    const auto wanted = static_cast<std::size_t>(
        std::min(round_up(bytes - done, limits.largest_task), most_window));
    const std::optional<staging_window> pinned = staging_window::lease(wanted, warm);
    if (!pinned && pageable_window.data() == nullptr) {
      pageable_window = page_mapping(std::min(wanted, 4 * mib));
    }
    const std::span<std::byte> window =
        pinned ? std::span(pinned->data(), std::min(pinned->size(), wanted))
               : std::span(pageable_window.data(), pageable_window.size());
    // A copy that got less than it could use asks again now and then.
    constexpr std::ptrdiff_t laps_per_lease = 16;
    const bool satisfied = pinned && window.size() >= std::min(wanted, staging_window::largest());
    const std::ptrdiff_t count =
        satisfied ? bytes - done : std::min(bytes - done, laps_per_lease * std::ssize(window));
    passage(way, host, device, {done, count}, window, largest_task, workers).run();
    done += count;
  }
}

}  // namespace ferry::detail
