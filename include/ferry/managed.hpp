#pragma once

#include <ferry/as_view.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/detail/operand.hpp>
#include <ferry/device.hpp>
#include <ferry/stream.hpp>

namespace ferry {

/// Hints for managed memory. They change its speed and never its contents.
enum class advice {
  /// Each processor that reads it keeps its own copy.
  read_mostly,
  /// The pages stay on the named processor where they can.
  preferred_location,
  /// The named processor keeps the pages mapped, wherever they live.
  accessed_by,
};

namespace detail {
FERRY_API void prefetch(const layout& memory, device_id to, cudaStream_t stream);
FERRY_API void advise(const layout& memory, advice hint, device_id where, bool set);
}  // namespace detail

/// Starts to move the pages of managed `memory` to a GPU or to `cpu`, after the work queued on
/// `stream`.
///
/// It moves every page from the lowest element to the highest, gaps included. It does nothing if
/// the GPU lacks concurrent managed access.
///
/// @throws invalid_argument if the memory is not managed, or the GPU does not exist.
template <detail::viewable Memory>
void prefetch(const Memory& memory, device_id to, stream_ref stream = {nullptr}) {
  detail::prefetch(detail::layout_of(as_view(memory)), to, stream.get());
}

/// Sets `hint` on the pages of managed `memory`.
///
/// `where` is the GPU, or `cpu`, that the hint names; `advice::read_mostly` ignores it. The call
/// does nothing if the GPU lacks concurrent managed access.
///
/// @throws invalid_argument if the memory is not managed, or the GPU does not exist.
template <detail::viewable Memory>
void advise(const Memory& memory, advice hint, device_id where = current_device()) {
  detail::advise(detail::layout_of(as_view(memory)), hint, where, true);
}

/// Removes a hint that `advise` set. It takes the same arguments, and throws the same errors.
template <detail::viewable Memory>
void unadvise(const Memory& memory, advice hint, device_id where = current_device()) {
  detail::advise(detail::layout_of(as_view(memory)), hint, where, false);
}

}  // namespace ferry
