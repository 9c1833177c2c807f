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
  /// It stays at the named place where it can.
  preferred_location,
  /// The named processor keeps it mapped, wherever it lives.
  accessed_by,
};

namespace detail {
FERRY_API void prefetch(const layout& memory, device_id to, cudaStream_t stream);
FERRY_API void advise(const layout& memory, advice hint, device_id where, bool set);
}  // namespace detail

/// Moves the pages of managed `memory` to a GPU or to `cpu`, in the order of `stream`. Does
/// nothing where the GPU cannot prefetch.
///
/// @throws invalid_argument if the memory is not managed.
template <detail::viewable Memory>
void prefetch(const Memory& memory, device_id to, stream_ref stream = {nullptr}) {
  detail::prefetch(detail::layout_of(as_view(memory)), to, stream.get());
}

/// Sets `hint` on the pages of managed `memory`. `read_mostly` ignores `where`.
template <detail::viewable Memory>
void advise(const Memory& memory, advice hint, device_id where = current_device()) {
  detail::advise(detail::layout_of(as_view(memory)), hint, where, true);
}

/// Takes back what `advise` set.
template <detail::viewable Memory>
void unadvise(const Memory& memory, advice hint, device_id where = current_device()) {
  detail::advise(detail::layout_of(as_view(memory)), hint, where, false);
}

}  // namespace ferry
