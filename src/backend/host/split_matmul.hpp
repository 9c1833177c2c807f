#pragma once

#include "backend/arithmetic.hpp"

namespace ferry::detail {

/// Computes `product` as `matmul_kernel::tensor` does on a GPU, from the operands at these host
/// addresses. Returns false, with nothing written, for values that the method cannot serve.
[[nodiscard]] bool try_split_matmul(const float* a, const float* b, float* c,
                                    const matrix_product& product);

}  // namespace ferry::detail
