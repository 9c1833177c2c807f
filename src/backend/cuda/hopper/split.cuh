#pragma once

#include "backend/cuda/matrix.cuh"
#include "backend/float_split.hpp"
#include "backend/split_workspace.hpp"

namespace ferry::detail {

static_assert(sizeof(line_summary) == line_summary_bytes);

inline constexpr unsigned whole_warp = 0xFFFF'FFFFU;

/// One operand's share of the workspace.
struct split_operand {
  /// One for each line, the padding included.
  line_summary* summaries;
  std::byte* blocks;
};

/// A product's workspace, as its kernels see it.
struct split_product {
  explicit split_product(const matrix_product& product)
      : layout(product.m, product.n, product.k),
        refused(reinterpret_cast<int*>(product.workspace)),
        a{reinterpret_cast<line_summary*>(product.workspace + layout.a_summaries),
          product.workspace + layout.a_blocks},
        b{reinterpret_cast<line_summary*>(product.workspace + layout.b_summaries),
          product.workspace + layout.b_blocks} {}

  split_workspace layout;
  /// Not zero if the split operands would not give an accurate product.
  int* refused;
  split_operand a;
  split_operand b;
};

/// Fills the whole workspace from the product's operands.
void launch_split(const matrix_product& product, cudaStream_t stream);

}  // namespace ferry::detail
