#pragma once

#include <atomic>
#include <cstdint>

namespace ferry::detail {

/// The driver's thread for one device's host functions, which ferry starts early.
///
/// Driver 580 otherwise starts it when a busy stream first ends that has used a stream-ordered
/// pool, or waited for one that has. If that is the default stream of an exiting thread, the exit
/// holds a lock that the new thread needs, and waits for that thread for ever.
class callback_thread {
 public:
  /// Starts it once for `context`, the id of the current one. After a failure, which stops nothing
  /// else from working, the next call tries again.
  void start(std::uint64_t context) noexcept;

 private:
  std::atomic<std::uint64_t> started_in_ = 0;
};

}  // namespace ferry::detail
