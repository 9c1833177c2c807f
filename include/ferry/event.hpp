#pragma once

#include <ferry/detail/config.hpp>
#include <ferry/detail/resource.hpp>
#include <ferry/device.hpp>
#include <ferry/stream.hpp>

#include <cuda_runtime_api.h>

#include <chrono>

namespace ferry {

/// Marks a point in a stream, to wait for it or to time it. One never recorded has passed.
class FERRY_API event {
 public:
  explicit event(device_id device = current_device());

  [[nodiscard]] cudaEvent_t get() const noexcept { return event_->handle; }
  [[nodiscard]] device_id device() const noexcept { return event_->device; }

  /// Moves the mark to the end of the work now queued on `stream`, which must be on its device.
  void record(stream_ref stream);

  void synchronize() const;
  [[nodiscard]] bool done() const;

  /// The GPU's time from `start` to this event. Waits for both.
  [[nodiscard]] std::chrono::duration<double> since(const event& start) const;

 private:
  detail::owned<detail::on_device<cudaEvent_t>> event_;
};

}  // namespace ferry
