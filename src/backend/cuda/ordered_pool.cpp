#include "backend/cuda/ordered_pool.hpp"

#include "backend/context.hpp"
#include "backend/cuda/call.hpp"
#include "system/byte_size.hpp"

#include <cstdint>

namespace ferry::detail {
namespace {

// What a pool keeps across a synchronization.
constexpr std::uint64_t pool_retention = gib;

/// Makes the driver start the context's thread for host functions now.
///
/// Driver 580 otherwise starts it when a busy stream first ends that has used a pool, or waited for
/// one that has. If that is the default stream of an exiting thread, the exit holds a lock that the
/// new thread needs, and waits for that thread for ever.
void start_callback_thread() {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  const cudaError_t launched = cudaLaunchHostFunc(stream, [](void*) {}, nullptr);
  require(cudaStreamDestroy(stream), "cudaStreamDestroy");
  require(launched, "cudaLaunchHostFunc");
}

}  // namespace

cudaMemPool_t create_ordered_pool(int device) {
  const relaxed_capture relaxed;
  // Where no thread can start the pool still works, and the driver has none to wait for.
  attempt(start_callback_thread);

  cudaMemPoolProps wanted{};
  wanted.allocType = cudaMemAllocationTypePinned;
  wanted.location.type = cudaMemLocationTypeDevice;
  wanted.location.id = device;
  cudaMemPool_t pool = nullptr;
  require(cudaMemPoolCreate(&pool, &wanted), "cudaMemPoolCreate");
  std::uint64_t retention = pool_retention;
  cudaError_t status = cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &retention);
  if (status == cudaSuccess) {
    // Otherwise CUDA may make one stream wait for another, to reuse a block freed there.
    int allowed = 0;
    status = cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &allowed);
  }
  if (status != cudaSuccess) {
    static_cast<void>(cudaMemPoolDestroy(pool));
    require(status, "cudaMemPoolSetAttribute");
  }
  return pool;
}

}  // namespace ferry::detail
