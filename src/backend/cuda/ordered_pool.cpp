#include "backend/cuda/ordered_pool.hpp"

#include "backend/backend.hpp"
#include "backend/cuda/call.hpp"

#include <cstdint>

namespace ferry::detail {

cudaMemPool_t create_ordered_pool(int device) {
  const relaxed_capture relaxed;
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

void update_release_threshold(cudaMemPool_t pool) {
  const relaxed_capture relaxed;
  std::uint64_t threshold = 0;
  require(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &threshold),
          "cudaMemPoolGetAttribute");
  threshold += pool_retention;
  require(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold),
          "cudaMemPoolSetAttribute");
}

}  // namespace ferry::detail
