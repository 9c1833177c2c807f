#pragma once

#include <ferry/detail/buffer.hpp>

namespace ferry::detail {

/// Device or managed memory of the current device: from its pool in the order of `stream`, or if
/// that is null from CUDA itself. The pool gives up what it holds before this gives up.
///
/// @throws out_of_memory with the figures.
[[nodiscard]] void* allocate_on_gpu(memory_kind kind, std::size_t bytes, cudaStream_t stream);

}  // namespace ferry::detail
