#pragma once

#include "driver/uncancellable.hpp"

#include <cuda.h>

#include <optional>

// While the driver makes a pageable copy, it holds back other threads' calls to that stream, so the
// copy sees all of their work or none of it. ferry's copy runs on streams of its own, and keeps
// that rule here: calls that the driver would order take turns, first come, first served.
namespace ferry::tools {

/// A call that is in the driver or in the engine, or is waiting to be.
struct call_in_line {
  CUstream stream = nullptr;
  /// The context whose legacy stream orders this one. Null for a non-blocking stream.
  CUcontext context = nullptr;
  bool exclusive = false;
  call_in_line* older = nullptr;
};

/// For a call that the driver makes. It waits only for ferry's copies, and until one of them meets
/// another thread's call it takes no lock. Here and below, the stream is never handle 0.
class shared_turn {
 public:
  explicit shared_turn(CUstream stream) noexcept;
  shared_turn(const shared_turn&) = delete;
  shared_turn& operator=(const shared_turn&) = delete;
  ~shared_turn();

 private:
  enum class way : unsigned char { nested, counted, in_line };

  way way_ = way::nested;
  /// A cancelled thread would leave a piece of its stack in the line.
  std::optional<uncancellable> while_in_line_;
  call_in_line call_;
};

/// For a copy that ferry makes, on a thread that cannot be cancelled.
class exclusive_turn {
 public:
  /// A copy that the driver might queue without waiting must not be `patient`: the call ahead may
  /// be waiting for what the program does after the copy.
  exclusive_turn(CUstream stream, bool patient) noexcept;
  exclusive_turn(const exclusive_turn&) = delete;
  exclusive_turn& operator=(const exclusive_turn&) = delete;
  ~exclusive_turn();

  /// If not, the copy is the driver's.
  [[nodiscard]] bool granted() const noexcept { return granted_; }

 private:
  bool granted_ = false;
  call_in_line call_;
};

/// For a forked child, in which the calls in line will never end.
void abandon_turns() noexcept;

}  // namespace ferry::tools
