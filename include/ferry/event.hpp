#pragma once

#include <ferry/detail/config.hpp>
#include <ferry/detail/resource.hpp>
#include <ferry/device.hpp>
#include <ferry/stream.hpp>

#include <cuda_runtime_api.h>

#include <chrono>

namespace ferry {

/// Owns a CUDA event, which marks a point in a stream, to wait for it or to time it. Move-only.
///
/// An event that was never recorded counts as done. Using one that was moved from throws
/// `invalid_argument`.
class FERRY_API event {
 public:
  /// Creates an event for the streams of `device`.
  ///
  /// @throws invalid_argument if that GPU does not exist.
  explicit event(device_id device = current_device());

  /// The handle, for CUDA calls. The event still owns it.
  [[nodiscard]] cudaEvent_t get() const noexcept { return event_->handle; }
  /// The GPU that the event belongs to.
  [[nodiscard]] device_id device() const noexcept { return event_->device; }

  /// Marks the end of the work now queued on `stream`, in place of any earlier mark. The stream
  /// must be on the event's GPU.
  void record(stream_ref stream);

  /// Waits until the work before the mark has ended.
  ///
  /// @throws cuda_error if that work failed.
  void synchronize() const;
  /// Whether the work before the mark has ended. It does not wait.
  [[nodiscard]] bool done() const;

  /// The GPU's time from `start` to this event. Both must have been recorded, and it waits for
  /// both.
  [[nodiscard]] std::chrono::duration<double> since(const event& start) const;

 private:
  detail::owned<detail::on_device<cudaEvent_t>> event_;
};

}  // namespace ferry
