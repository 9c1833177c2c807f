#pragma once

#include <cstddef>
#include <string>

namespace ferry::tools {

/// Row-major `c` (m by n) = `a` (m by k) times `b` (k by n).
struct float_product {
  std::size_t m;
  std::size_t n;
  std::size_t k;
  const float* a;
  const float* b;
  float* c;
};

/// cuBLAS as a baseline, in true FP32. It is loaded at run time, so that ferry starts without it.
namespace cublas {

/// The reason why cuBLAS cannot be used. Empty if it can.
[[nodiscard]] std::string skipped();

/// `cublasSgemm` on device memory, waited for.
void multiply(const float_product& product);

/// `cublasXtSgemm` on host memory.
void multiply_from_host(const float_product& product, int block_side);

}  // namespace cublas
}  // namespace ferry::tools
