#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace ferry::detail {

/// A simulated stream: tasks that run in order on a thread of their own.
class work_queue : public std::enable_shared_from_this<work_queue> {
 public:
  using task = std::function<void()>;

  /// A point in a queue, which has passed once the tasks before it have ended.
  struct mark {
    std::shared_ptr<work_queue> queue;
    std::uint64_t position;

    [[nodiscard]] bool passed() const;
    void wait() const;
  };

  explicit work_queue(int device) : device_(device) {}

  [[nodiscard]] int device() const noexcept { return device_; }

  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }

  /// The task must not throw.
  void push(task work);

  /// @throws cuda_error under capture, when no work really runs.
  [[nodiscard]] mark end();

  /// Lets the thread end once the queue is empty.
  void close();

  /// Until `end_capture`, tasks are collected instead of run.
  void begin_capture();
  [[nodiscard]] std::vector<task> end_capture();
  [[nodiscard]] bool capturing() const;

 private:
  void serve();

  static inline std::atomic<std::uint64_t> queues_made = 0;

  int device_;
  std::uint64_t id_ = ++queues_made;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<task> tasks_;
  std::optional<std::vector<task>> captured_;
  std::uint64_t pushed_ = 0;
  std::uint64_t ended_ = 0;
  bool serving_ = false;
  bool closed_ = false;
};

}  // namespace ferry::detail
