// Copies in contexts other than the primary one.
#include "guests/driver_calls.hpp"

#include <array>

// NOLINTNEXTLINE(readability-identifier-naming): cuda.h declares it only under other options
extern "C" CUresult cuCtxCreate_v2(CUcontext*, unsigned, CUdevice);

namespace guest {
namespace {

CUcontext enter_new_context() {
  CUcontext context = nullptr;
  must(cuCtxCreate_v2(&context, 0, 0));
  return context;
}

}  // namespace

void copy_in_short_lived_contexts() {
  round_trip();
  must(cuDevicePrimaryCtxReset(0));
  start();
  round_trip();
  must(cuDevicePrimaryCtxReset(0));
  for (int iteration = 0; iteration < 5; ++iteration) {
    CUcontext own = enter_new_context();
    round_trip();
    must(cuCtxDestroy(own));
  }
}

void copy_in_a_green_context() {
#if CUDA_VERSION >= 12040
  CUdevResource multiprocessors{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
  must(cuDeviceGetDevResource(0, &multiprocessors, CU_DEV_RESOURCE_TYPE_SM));
  must(cuDevResourceGenerateDesc(&description, &multiprocessors, 1));
  must(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  must(cuCtxFromGreenCtx(&context, green));
  must(cuCtxSetCurrent(context));
  // Memory from a pool has no context, so only the current context shows that this copy is green.
  CUdeviceptr pooled = 0;
  const bytes sent = random_bytes(size);
  must(cuMemAllocAsync(&pooled, size, nullptr));
  must(cuMemcpyHtoD(pooled, sent.data(), size));
  expect(contents_of(pooled, size) == sent, "an upload");
  must(cuGreenCtxDestroy(green));
  start();
  round_trip();
#else
  skip("needs CUDA 12.4");
#endif
}

void copy_across_contexts() {
  const CUdeviceptr ours = allocate(size);
  CUcontext other = enter_new_context();
  const CUdeviceptr theirs = allocate(size);
  CUstream their_stream = new_stream();
  start();
  unsigned seed = 0;
  const auto there_and_back = [&](CUdeviceptr gpu, CUstream stream) {
    const bytes sent = random_bytes(size, ++seed);
    bytes back(size);
    must(cuMemcpyHtoDAsync(gpu, sent.data(), size, stream));
    must(cuMemcpyDtoHAsync(back.data(), gpu, size, stream));
    must(cuStreamSynchronize(stream));
    expect(back == sent, "a round trip across contexts");
  };
  there_and_back(ours, their_stream);
  there_and_back(theirs, their_stream);
  there_and_back(theirs, nullptr);
  must(cuCtxSetCurrent(other));
  there_and_back(theirs, their_stream);
}

void copy_in_many_contexts() {
  std::array<CUcontext, 5> contexts{};
  for (CUcontext& each : contexts) {
    each = enter_new_context();
    round_trip();
  }
}

}  // namespace guest
