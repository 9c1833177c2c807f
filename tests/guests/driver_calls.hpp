#pragma once

#include "guests/guest.hpp"

#include <cuda.h>

#include <thread>

namespace guest {

inline CUdeviceptr allocate(std::size_t count) {
  CUdeviceptr data = 0;
  must(cuMemAlloc(&data, count));
  return data;
}

inline std::jthread in_this_context(const std::function<void()>& work) {
  CUcontext context = nullptr;
  must(cuCtxGetCurrent(&context));
  return std::jthread([=] {
    must(cuCtxSetCurrent(context));
    work();
  });
}

/// All but the last of the rows that `host` has room for. `Request` may also be `CUDA_MEMCPY3D`.
template <class Request = CUDA_MEMCPY2D>
Request rows_between(bytes& host, CUdeviceptr gpu, bool up, std::size_t width,
                     std::size_t host_pitch, std::size_t gpu_pitch) {
  Request rows{};
  rows.WidthInBytes = width;
  rows.Height = host.size() / host_pitch - 1;
  rows.srcHost = rows.dstHost = host.data();
  rows.srcDevice = rows.dstDevice = gpu;
  (up ? rows.srcMemoryType : rows.dstMemoryType) = CU_MEMORYTYPE_HOST;
  (up ? rows.dstMemoryType : rows.srcMemoryType) = CU_MEMORYTYPE_DEVICE;
  (up ? rows.srcPitch : rows.dstPitch) = host_pitch;
  (up ? rows.dstPitch : rows.srcPitch) = gpu_pitch;
  return rows;
}

// What `ferry trace` should find fault with.
void wasteful_calls();
void wasteful_allocations();

void copy_in_a_constructor();
void copy_while_cancelled();
void hand_over_a_pinned_block();

}  // namespace guest
