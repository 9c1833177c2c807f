#include "guests/driver_calls.hpp"

namespace guest {

void wasteful_calls() {
  bytes host = random_bytes(4 * mib);
  const CUdeviceptr gpu = allocate(4 * mib);
  for (int iteration = 0; iteration < 200; ++iteration) {
    must(cuMemcpyHtoD(gpu, host.data(), 64));
  }
  for (int iteration = 0; iteration < 5; ++iteration) {
    must(cuMemcpyHtoD(gpu, host.data(), host.size()));
    must(cuMemHostRegister(host.data(), host.size(), 0));
    must(cuMemHostUnregister(host.data()));
    CUdeviceptr brief = 0;
    must(cuMemAlloc(&brief, mib));
    must(cuMemFree(brief));
  }
  must(cuMemcpyDtoHAsync(host.data(), gpu, host.size(), nullptr));
  const CUDA_MEMCPY2D narrow = rows_between(host, gpu, true, 8, 32, 8);
  must(cuMemcpy2DUnaligned(&narrow));
  for (const bool used : {false, true}) {
    bytes large(64 * mib);
    must(cuMemHostRegister(large.data(), large.size(), 0));
    must(used ? cuMemcpyHtoD(gpu, &large[mib], mib) : CUDA_SUCCESS);
    must(cuMemHostUnregister(large.data()));
  }
}

void wasteful_allocations() {
  for (int iteration = 0; iteration < 4; ++iteration) {
    CUdeviceptr pitched = 0;
    std::size_t pitch = 0;
    must(cuMemAllocPitch(&pitched, &pitch, 1000, 300, 4));
    must(cuMemFree(pitched));
    void* pinned = nullptr;
    must(cuMemAllocHost(&pinned, mib));
    must(cuMemFreeHost(pinned));
    must(cuMemHostAlloc(&pinned, 2 * mib, 0));
    must(cuMemFreeHost(pinned));
  }
  for (const bool mapped : {false, true}) {
    void* large = nullptr;
    CUdeviceptr for_kernels = 0;
    must(cuMemHostAlloc(&large, (mapped ? 65 : 64) * mib, CU_MEMHOSTALLOC_DEVICEMAP));
    must(mapped ? cuMemHostGetDevicePointer(&for_kernels, large, 0) : CUDA_SUCCESS);
    must(cuMemFreeHost(large));
  }
}

}  // namespace guest
