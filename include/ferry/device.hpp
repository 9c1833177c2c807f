#pragma once

#include <ferry/detail/config.hpp>

#include <cuda_runtime_api.h>

namespace ferry {

/// A GPU, by its CUDA ordinal. It is a type of its own so that it is never taken for an extent.
class device_id {
 public:
  /// No device: what a default-constructed or moved-from array reports.
  constexpr device_id() = default;

  /// The GPU that `cudaSetDevice(ordinal)` would choose. The calls that use it check that it
  /// exists.
  constexpr explicit device_id(int ordinal) noexcept : ordinal_(ordinal) {}

  /// The ordinal, for CUDA calls.
  [[nodiscard]] constexpr int get() const noexcept { return ordinal_; }

  /// Whether both name the same device.
  friend constexpr bool operator==(device_id, device_id) = default;

 private:
  int ordinal_ = cudaInvalidDeviceId;
};

/// The host: what a `host_array` reports, and what `prefetch`, `advise` and `load` also take.
inline constexpr device_id cpu{cudaCpuDeviceId};

/// The number of GPUs: 0 on a machine with no GPU or no driver.
[[nodiscard]] FERRY_API int device_count();

/// The calling thread's current GPU, as `cudaSetDevice` left it.
///
/// @throws no_device if the machine has no GPU or no driver.
[[nodiscard]] FERRY_API device_id current_device();

}  // namespace ferry
