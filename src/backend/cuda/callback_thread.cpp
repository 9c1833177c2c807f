#include "backend/cuda/callback_thread.hpp"

#include "backend/context.hpp"
#include "backend/cuda/call.hpp"

namespace ferry::detail {

void callback_thread::start(std::uint64_t context) noexcept {
  if (started_in_ == context) {
    return;
  }
  // Callers that race each launch one, so that none returns before the thread runs.
  ignore_errors([&] {
    const relaxed_capture relaxed;
    cudaStream_t stream = nullptr;
    require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    const cudaError_t launched = cudaLaunchHostFunc(stream, [](void*) {}, nullptr);
    require(cudaStreamDestroy(stream), "cudaStreamDestroy");
    require(launched, "cudaLaunchHostFunc");
    started_in_ = context;
  });
}

}  // namespace ferry::detail
