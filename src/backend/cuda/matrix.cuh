#pragma once

#include "backend/arithmetic.hpp"

#include <cuda_runtime.h>

#include <cstdint>

namespace ferry::detail {

/// A matrix as the matmul kernels see it. Strides are in elements.
template <class T>
struct matrix {
  matrix(const matrix_ref& erased, std::ptrdiff_t row_count, std::ptrdiff_t column_count)
      : data(reinterpret_cast<T*>(erased.data)),
        rows(row_count),
        columns(column_count),
        row_stride(erased.row_stride),
        column_stride(erased.column_stride) {}

  __device__ T* at(std::int64_t row, std::int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  __device__ bool has(std::int64_t row, std::int64_t column) const {
    return row < rows && column < columns;
  }

  T* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

}  // namespace ferry::detail
