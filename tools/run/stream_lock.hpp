#pragma once

#include "driver/uncancellable.hpp"

#include <cuda.h>

#include <optional>

// While the driver makes a pageable copy, it holds back other threads' calls to that stream, so the
// copy sees all of their work or none of it. ferry's copy runs on streams of its own, so it keeps
// that rule with a first-come, first-served reader-writer lock on the program's stream. ferry's
// copies take the lock exclusively, and calls that go to the driver share it.
//
// The streams given here must be explicit: the caller resolves handle 0 to a default stream.
namespace ferry::tools {

/// An entry in the queue of calls that hold a stream lock or are waiting for one.
struct lock_request {
  CUstream stream = nullptr;
  /// The context whose legacy stream orders this one. Null for a non-blocking stream.
  CUcontext context = nullptr;
  bool exclusive = false;
  lock_request* older = nullptr;
};

/// Held around a call that goes to the driver. It waits only for ferry's copies. On its fast path,
/// when no copy is running and none has ever met another thread's call, it takes no mutex.
class shared_stream_lock {
 public:
  explicit shared_stream_lock(CUstream stream) noexcept;
  shared_stream_lock(const shared_stream_lock&) = delete;
  shared_stream_lock& operator=(const shared_stream_lock&) = delete;
  ~shared_stream_lock();

 private:
  enum class mode : unsigned char { nested, fast_path, queued };

  mode mode_ = mode::nested;
  /// A cancelled thread would leave the queue pointing into its stack.
  std::optional<uncancellable> while_queued_;
  lock_request call_;
};

/// Held around a copy that ferry makes. The thread must have cancellation disabled.
class exclusive_stream_lock {
 public:
  /// With `may_block` false, it gives up after a millisecond or two. Pass false for a copy that the
  /// driver might queue without waiting, because the call ahead may be waiting for something that
  /// the program does only after the copy.
  exclusive_stream_lock(CUstream stream, bool may_block) noexcept;
  exclusive_stream_lock(const exclusive_stream_lock&) = delete;
  exclusive_stream_lock& operator=(const exclusive_stream_lock&) = delete;
  ~exclusive_stream_lock();

  /// Whether the lock was acquired. If it was not, the driver must make the copy.
  [[nodiscard]] bool granted() const noexcept { return granted_; }

 private:
  bool granted_ = false;
  lock_request call_;
};

/// Turns the queue off in a forked child, where the threads that hold the locks do not exist.
void abandon_stream_locks() noexcept;

}  // namespace ferry::tools
