#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <utility>

namespace ferry::detail {

/// Numbered tasks that the owner releases in order, and that any thread may claim and run.
/// A claimed task is never given to another thread: the first could still write late.
class task_queue {
 public:
  explicit task_queue(std::function<void(std::size_t)> run) : run_(std::move(run)) {}

  /// Lets tasks below `count` run. What the owner wrote before is visible to them.
  void release(std::size_t count) noexcept { released_.store(count, std::memory_order_release); }

  /// Tasks that are released and not yet claimed.
  [[nodiscard]] std::size_t backlog() const noexcept {
    const std::size_t next = next_.load(std::memory_order_relaxed);
    const std::size_t released = released_.load(std::memory_order_relaxed);
    return released > next ? released - next : 0;
  }

  /// Runs one task, if there is one. After a task has thrown, no further one starts.
  bool run_one() noexcept {
    std::size_t task = next_.load(std::memory_order_relaxed);
    do {
      if (task >= released_.load(std::memory_order_acquire) ||
          failing_.test(std::memory_order_relaxed)) {
        return false;
      }
    } while (!next_.compare_exchange_weak(task, task + 1, std::memory_order_relaxed));
    try {
      run_(task);
    } catch (...) {
      if (!failing_.test_and_set(std::memory_order_relaxed)) {
        failure_ = std::current_exception();
        failed_.store(true, std::memory_order_release);
      }
    }
    return true;
  }

  void rethrow_failure() const {
    if (failed_.load(std::memory_order_acquire)) {
      std::rethrow_exception(failure_);
    }
  }

 private:
  std::function<void(std::size_t)> run_;
  std::exception_ptr failure_;
  std::atomic_flag failing_;
  std::atomic<bool> failed_ = false;
  alignas(64) std::atomic<std::size_t> next_ = 0;
  std::atomic<std::size_t> released_ = 0;
};

}  // namespace ferry::detail
