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

enum class may_stall : bool { no, yes };

/// Gives memory back to the current device's pool, in the order of `stream`. What the pool then
/// has past `pool_retention` goes back to the driver: at once if the stream is idle or the call
/// may stall, and otherwise when the program next waits for the GPU.
void release_to_pool(void* data, std::size_t bytes, cudaStream_t stream, may_stall stall);

}  // namespace ferry::detail
