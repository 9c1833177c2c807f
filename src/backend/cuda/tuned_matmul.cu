#include "backend/cuda/kernels.hpp"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/tuned_matmul.cuh"
#include "system/byte_size.hpp"

#include <algorithm>
#include <cstdlib>

namespace ferry::detail {
namespace {

using large_floats = tiling<float, 4, 2, 8, 16, 8, 3, 1>;
using small_floats = tiling<float, 2, 2, 8, 8, 16, 3, 3>;
using doubles = tiling<double, 2, 2, 8, 8, 8, 3, 2>;
static_assert(large_floats::rows == large_float_tile.rows &&
              large_floats::columns == large_float_tile.columns);
static_assert(small_floats::rows == small_float_tile.rows &&
              small_floats::columns == small_float_tile.columns);

template <class T>
bool takes_vectors(const matrix<T>& operand) {
  constexpr std::int64_t vector = widest_word / sizeof(T);
  return operand.column_stride == 1 && operand.row_stride % vector == 0 &&
         reinterpret_cast<std::uintptr_t>(operand.data) % widest_word == 0;
}

template <class Tiling>
std::ptrdiff_t tiles_of(const matrix_product& product) {
  return divide_up<std::ptrdiff_t>(product.m, Tiling::rows) *
         divide_up<std::ptrdiff_t>(product.n, Tiling::columns);
}

template <class Tiling>
void launch_tiling(const matrix_product& product, std::ptrdiff_t longest_sum, cudaStream_t stream,
                   const int* only_if) {
  using T = typename Tiling::value;
  static_assert(Tiling::shared_bytes <= 48 << 10, "more needs an attribute, and a newer GPU");
  const matrix<T> c(product.c, product.m, product.n);
  const auto max_steps = round_up<std::ptrdiff_t>(
      divide_up(product.k, divide_up(product.k, longest_sum)), Tiling::depth);
  for (std::ptrdiff_t first = 0; first < product.k; first += max_steps) {
    matrix<T> a(product.a.transposed(), std::min(max_steps, product.k - first), product.m);
    matrix<T> b(product.b, a.rows, product.n);
    a.data += first * a.row_stride;
    b.data += first * b.row_stride;
    const auto kernel = takes_vectors(a) ? (takes_vectors(b) ? tuned_matmul<Tiling, true, true>
                                                             : tuned_matmul<Tiling, true, false>)
                                         : (takes_vectors(b) ? tuned_matmul<Tiling, false, true>
                                                             : tuned_matmul<Tiling, false, false>);
    launch(kernel, static_cast<unsigned>(tiles_of<Tiling>(product)), Tiling::threads,
           Tiling::shared_bytes, stream, a, b, c, product.accumulate || first > 0, takes_vectors(c),
           only_if);
  }
}

}  // namespace

void launch_tuned_matmul(const matrix_product& given, int multiprocessors, cudaStream_t stream,
                         const int* only_if) {
  matrix_product product = given;
  // Neighbouring threads write along C's rows, so a column-major C is computed as its transpose.
  if (std::abs(given.c.row_stride) < std::abs(given.c.column_stride)) {
    product = {given.type,
               given.kernel,
               given.n,
               given.m,
               given.k,
               given.b.transposed(),
               given.a.transposed(),
               given.c.transposed(),
               given.accumulate};
  }
  // Rounding error grows with the length of a running sum, so each launch adds one stretch of the
  // inner axis to C. Each stretch costs a pass over C, so a smaller C gets shorter ones.
  if (product.type == number_type::float64) {
    launch_tiling<doubles>(product, 4096, stream, only_if);
  } else if (tuned_float_tile(product.m, product.n, multiprocessors).rows == large_floats::rows) {
    launch_tiling<large_floats>(product, 4096, stream, only_if);
  } else {
    launch_tiling<small_floats>(
        product, tiles_of<small_floats>(product) < multiprocessors ? 256 : 1024, stream, only_if);
  }
}

}  // namespace ferry::detail
