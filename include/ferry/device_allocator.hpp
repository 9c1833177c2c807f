#pragma once

#include <ferry/detail/config.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>

namespace ferry {

/// A source of device memory of your own, such as RMM's. Pass one to a `device_array`, and keep
/// it alive for as long as the array. ferry calls it with the array's device current.
class FERRY_API device_allocator {
 public:
  virtual ~device_allocator() = default;

  /// Memory aligned to 256 bytes that later work on `stream` may use. Throws if there is none.
  [[nodiscard]] virtual void* allocate(std::size_t bytes, cudaStream_t stream) = 0;

  /// Takes back memory that only the work already queued on `stream` still uses.
  virtual void deallocate(void* data, std::size_t bytes, cudaStream_t stream) noexcept = 0;
};

}  // namespace ferry
