#pragma once

#include <cuda_runtime_api.h>

namespace ferry::detail {

[[nodiscard]] cudaMemPool_t create_ordered_pool(int device);

/// Lets the pool keep `pool_retention` bytes besides those in use. CUDA's release threshold counts
/// both, so beside large live arrays a fixed one would unmap every released block.
void update_release_threshold(cudaMemPool_t pool);

}  // namespace ferry::detail
