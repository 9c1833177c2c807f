#pragma once

#include <cuda_runtime_api.h>

namespace ferry::detail {

/// Makes a stream-ordered pool on `device`, which must be the current one.
[[nodiscard]] cudaMemPool_t create_ordered_pool(int device);

}  // namespace ferry::detail
