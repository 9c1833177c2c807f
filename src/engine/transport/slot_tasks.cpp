#include "engine/transport/slot_tasks.hpp"

#include <algorithm>
#include <bit>

namespace ferry::detail {
namespace {

std::ptrdiff_t power_of_two_within(std::ptrdiff_t value, std::ptrdiff_t low, std::ptrdiff_t high) {
  return static_cast<std::ptrdiff_t>(
      std::bit_floor(static_cast<std::size_t>(std::clamp(value, low, high))));
}

}  // namespace

staged_copy::sizes staged_copy::sizes_for(std::ptrdiff_t bytes) const noexcept {
  if (way == direction::down) {
    return {limits.download_window, limits.largest_task, false};
  }
  const bool warm = demotes_stores() && bytes >= limits.smallest_cached_upload;
  if (warm && host.chooses_stores() && packs_into_cache(bytes, available_threads())) {
    return {limits.demoted_window, limits.largest_demoted_task, warm};
  }
  return {limits.upload_window, limits.largest_upload_task, warm};
}

slot_tasks::slot_tasks(const staged_copy& copy, byte_range range, std::span<std::byte> window,
                       std::ptrdiff_t largest_task)
    : queue_([this](std::size_t task) { run_task(task); }),
      copy_(copy),
      range_(range),
      window_(window.data()),
      threads_(static_cast<int>(
          std::clamp<std::ptrdiff_t>(range.count / copy.limits.bytes_per_thread, 1,
                                     std::min(copy.available_threads(), copy.host.max_threads())))),
      task_bytes_(
          power_of_two_within(range.count / threads_ / 4, copy.limits.smallest_task, largest_task)),
      count_(tasks_in(range.count)),
      slots_(std::min(count_, window.size() / task_bytes())),
      last_task_in_slot_(slots_) {}

std::size_t slot_tasks::tasks_in(std::ptrdiff_t bytes) const noexcept {
  return static_cast<std::size_t>(divide_up(bytes, task_bytes_));
}

byte_range slot_tasks::bytes_of(std::size_t first_task, std::size_t tasks) const noexcept {
  const std::ptrdiff_t offset = static_cast<std::ptrdiff_t>(first_task) * task_bytes_;
  return {range_.first + offset,
          std::min(static_cast<std::ptrdiff_t>(tasks) * task_bytes_, range_.count - offset)};
}

std::byte* slot_tasks::slot_of(std::size_t task) const noexcept {
  return window_ + task % slots_ * task_bytes();
}

void slot_tasks::release(worker_pool::shared_job& job, std::size_t dma_done,
                         std::size_t largest_dma) {
  if (copy_.way == direction::up) {
    queue_.release(std::min(count_, dma_done + slots_));
    return;
  }
  queue_.release(dma_done);
  const bool needs_all = copy_.host.dense() == nullptr ||
                         queue_.backlog() > largest_dma + largest_dma / 2 ||
                         count_ - dma_done <= tasks_in(copy_.limits.download_tail);
  job.set_threads(needs_all ? threads_ : std::min(threads_, copy_.limits.lean_download_threads));
}

std::size_t slot_tasks::count_done() {
  queue_.rethrow_failure();
  while (done_ < count_ &&
         last_task_in_slot_[done_ % slots_].load(std::memory_order_acquire) == done_ + 1) {
    ++done_;
  }
  return done_;
}

stores slot_tasks::stores_for(std::size_t task) const noexcept {
  const tuning& limits = copy_.limits;
  if (copy_.way == direction::down) {
    return range_.count < limits.smallest_streamed_destination ? stores::cached : stores::streaming;
  }
  const std::ptrdiff_t offset = static_cast<std::ptrdiff_t>(task) * task_bytes_;
  const bool cached = copy_.packs_into_cache(range_.count, threads_) &&
                      offset >= limits.streamed_head &&
                      range_.count - offset > limits.streamed_tail;
  return cached ? stores::demoted : stores::streaming;
}

void slot_tasks::run_task(std::size_t task) {
  copy_.host.move(bytes_of(task, 1), slot_of(task), stores_for(task));
  store_fence();
  last_task_in_slot_[task % slots_].store(task + 1, std::memory_order_release);
}

}  // namespace ferry::detail
