#pragma once

#include <ferry/detail/buffer.hpp>

#include <functional>

namespace ferry::detail {

/// Calls `allocate`, which takes `bytes` of the current device. The pool gives up what it holds
/// before this gives up.
///
/// @throws out_of_memory with the figures.
void with_room_for(std::size_t bytes, const std::function<void()>& allocate);

/// Device or managed memory of the current device: from its pool in the order of `stream`, or if
/// that is null from CUDA itself.
///
/// @throws out_of_memory as `with_room_for` does.
[[nodiscard]] void* allocate_on_gpu(memory_kind kind, std::size_t bytes, cudaStream_t stream);

}  // namespace ferry::detail
