#pragma once

#include <cuda_runtime.h>

namespace ferry::detail {

// Copies from global to shared memory that bypass the registers. GPUs before Ampere copy at once.

/// Copies the first `valid` of `Count` elements, and zeroes the rest without reading them.
template <int Count, class T>
__device__ __forceinline__ void copy_to_shared(T* shared, const T* global, int valid = Count) {
#if __CUDA_ARCH__ >= 800
  constexpr int bytes = Count * sizeof(T);
  const auto target = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  const int valid_bytes = valid * static_cast<int>(sizeof(T));
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(global),
                 "n"(bytes), "r"(valid_bytes)
                 : "memory");
  }
#else
  for (int index = 0; index < Count; ++index) {
    shared[index] = index < valid ? global[index] : 0;
  }
#endif
}

__device__ __forceinline__ void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits until at most `Pending` of this thread's groups are still on their way.
template <int Pending>
__device__ __forceinline__ void wait_for_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

}  // namespace ferry::detail
