#pragma once

#include <cuda_runtime_api.h>

namespace ferry::detail {

[[nodiscard]] cudaMemPool_t create_ordered_pool(int device);

}  // namespace ferry::detail
