#pragma once

#include "backend/backend.hpp"
#include "plan/route.hpp"

#include <ferry/copy.hpp>

#include <functional>
#include <string_view>
#include <vector>

namespace ferry::detail {

/// Keeps one call's promises about its stream: it starts after the work queued there, later work
/// sees its result, and it returns only when as much has ended as the caller asked for.
class operation {
 public:
  operation(cudaStream_t stream, completion until);
  operation(const operation&) = delete;
  operation& operator=(const operation&) = delete;
  /// After a failure, waits for what was queued, which may be using the caller's memory.
  ~operation();

  [[nodiscard]] backend& gpu() const noexcept { return gpu_; }
  /// The stream if it is being captured, and otherwise null.
  [[nodiscard]] cudaStream_t captured_stream() const noexcept {
    return capturing_ ? stream_ : nullptr;
  }
  [[nodiscard]] bool capturing() const noexcept { return capturing_; }

  /// Call it for all the memory before anything is written.
  ///
  /// @throws invalid_argument under capture, for memory that a graph cannot use.
  void involve(const place& memory);

  /// @throws invalid_argument under capture, saying that `what` cannot be captured.
  void refuse_capture(std::string_view what) const;

  /// Only `copy_async` may be captured.
  void refuse_capture_if_waiting() const;

  /// Waits for the stream, after which the CPU and other streams may touch the memory.
  void drain();

  /// The stream, for DMA, which any device's stream can do.
  [[nodiscard]] cudaStream_t stream_for_dma() noexcept;

  /// Calls `queue` with `device` current, and a stream of it that is ordered as the caller's.
  void on_device(int device, const std::function<void(cudaStream_t)>& queue);

  [[nodiscard]] transfer finish();

  /// `on_device` and `finish`, for a call that is one kernel. A graph can replay that.
  void run_kernel(int device, const std::function<void(cudaStream_t)>& queue);

  /// Ends the call without any wait.
  void leave_running() noexcept { queued_ = false; }

 private:
  void synchronize();

  backend& gpu_ = active_backend();
  cudaStream_t stream_;
  completion until_;
  bool capturing_;
  /// The device whose default stream the call is on, or -1 if the handle alone names the stream.
  int callers_device_;
  bool host_may_touch_ = false;
  bool drained_ = false;
  bool queued_ = false;
  /// The other devices whose default streams this call came after, and must come before.
  std::vector<int> joined_devices_;
};

}  // namespace ferry::detail
