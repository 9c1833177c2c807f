// The two textbook kernels, which show what tiling buys.
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/matrix.cuh"
#include "system/byte_size.hpp"

#include <ferry/matmul.hpp>

namespace ferry::detail {
namespace {

constexpr int tile = simple_tile;

struct position {
  std::int64_t row;
  std::int64_t column;
};

// The grid has one axis, since its others end at 65,535 blocks.
template <class T>
__device__ position own_element(const matrix<T>& c) {
  const std::int64_t tiles_across = (c.columns + tile - 1) / tile;
  return {blockIdx.x / tiles_across * tile + threadIdx.y,
          blockIdx.x % tiles_across * tile + threadIdx.x};
}

template <class T>
__global__ void naive_matmul(const matrix<T> a, const matrix<T> b, const matrix<T> c,
                             bool accumulate) {
  const auto [row, column] = own_element(c);
  if (!c.has(row, column)) {
    return;
  }
  T sum = accumulate ? *c.at(row, column) : 0;
  for (std::int64_t inner = 0; inner < a.columns; ++inner) {
    sum += *a.at(row, inner) * *b.at(inner, column);
  }
  *c.at(row, column) = sum;
}

template <class T>
__global__ void tiled_matmul(const matrix<T> a, const matrix<T> b, const matrix<T> c,
                             bool accumulate) {
  __shared__ T left[tile][tile];
  __shared__ T right[tile][tile];
  const auto [row, column] = own_element(c);
  T sum = accumulate && c.has(row, column) ? *c.at(row, column) : 0;
  for (std::int64_t first = 0; first < a.columns; first += tile) {
    left[threadIdx.y][threadIdx.x] =
        a.has(row, first + threadIdx.x) ? *a.at(row, first + threadIdx.x) : 0;
    right[threadIdx.y][threadIdx.x] =
        b.has(first + threadIdx.y, column) ? *b.at(first + threadIdx.y, column) : 0;
    __syncthreads();
#pragma unroll
    for (int inner = 0; inner < tile; ++inner) {
      sum += left[threadIdx.y][inner] * right[inner][threadIdx.x];
    }
    __syncthreads();
  }
  if (c.has(row, column)) {
    *c.at(row, column) = sum;
  }
}

}  // namespace

void launch_simple_matmul(const matrix_product& product, cudaStream_t stream) {
  const std::ptrdiff_t blocks =
      divide_up<std::ptrdiff_t>(product.m, tile) * divide_up<std::ptrdiff_t>(product.n, tile);
  with_real_type(product.type, [&]<class T>(T) {
    launch(product.kernel == matmul_kernel::naive ? naive_matmul<T> : tiled_matmul<T>,
           static_cast<unsigned>(blocks), dim3(tile, tile), 0, stream,
           {product.a, product.m, product.k}, {product.b, product.k, product.n},
           {product.c, product.m, product.n}, product.accumulate);
  });
}

}  // namespace ferry::detail
