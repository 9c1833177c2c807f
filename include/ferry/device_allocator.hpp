#pragma once

#include <ferry/detail/config.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>

namespace ferry {

/// The interface to a source of device memory of your own, such as RMM's.
///
/// Derive from it, pass an instance to the constructor of a `device_array` or `pitched_array`, and
/// keep it alive for as long as the array. ferry calls it with the array's GPU current, and with
/// the array's stream or else the legacy default stream.
class FERRY_API device_allocator {
 public:
  /// Lets a derived allocator be destroyed through this interface.
  virtual ~device_allocator() = default;

  /// Returns `bytes` bytes, aligned to 256, that later work on `stream` may use. If there is no
  /// memory it throws, or returns null, which ferry reports as `out_of_memory`.
  [[nodiscard]] virtual void* allocate(std::size_t bytes, cudaStream_t stream) = 0;

  /// Takes back a block from `allocate`. Only the work already queued on `stream` still uses it.
  virtual void deallocate(void* data, std::size_t bytes, cudaStream_t stream) noexcept = 0;
};

}  // namespace ferry
