#pragma once

#include <ferry/detail/config.hpp>
#include <ferry/detail/operand.hpp>
#include <ferry/rows.hpp>
#include <ferry/stream.hpp>
#include <ferry/transfer.hpp>

#include <cstddef>

namespace ferry {
namespace detail {

/// How much of an operation has ended when its call returns.
enum class completion : unsigned char {
  everything,
  /// All that uses host or managed memory.
  host_memory,
  nothing,
  /// What the CPU must do. DMA to and from pinned memory may still run.
  cpu_work,
};

FERRY_API transfer copy(const operand& src, const operand& dst, cudaStream_t stream,
                        completion until);
FERRY_API transfer copy_bytes(const void* src, void* dst, std::size_t bytes, cudaStream_t stream,
                              completion until);

template <class Src, class Dst>
transfer erase_and_copy(Src& src, Dst& dst, stream_ref stream, completion until) {
  return copy(holder_for<Src>(src).get(), holder_for<Dst>(dst).get(), stream.get(), until);
}

}  // namespace detail

/// Copies `src` into `dst`, after the work queued on the default stream, and waits for it.
///
/// Each side may be in any memory and have any strides. Element types and shapes must match,
/// except that a one-axis side matches any shape of its size, in row-major order.
///
/// @throws invalid_argument if the shapes differ or the memory overlaps; nothing is written.
template <class Src, class Dst, detail::stream_zero Zero = detail::callers_stream_zero>
  requires detail::writable_from<Dst, const Src>
void copy(const Src& src, Dst&& dst) {
  detail::erase_and_copy(src, dst, {nullptr, Zero}, detail::completion::everything);
}

/// Copies in the order of `stream`. On return ferry has finished with host and managed memory;
/// a copy between device arrays may still be running.
template <class Src, class Dst>
  requires detail::writable_from<Dst, const Src>
void copy(const Src& src, Dst&& dst, stream_ref stream) {
  detail::erase_and_copy(src, dst, stream, detail::completion::host_memory);
}

/// Starts a copy in the order of `stream`. Keep both sides alive, and leave their host memory
/// alone, until the transfer is done.
///
/// It returns at once, whatever the memory and even if the stream is busy, unless too many copies
/// are in flight. A copy that needs the CPU is refused while `stream` is being captured.
template <class Src, class Dst>
  requires detail::writable_from<Dst, const Src>
[[nodiscard]] transfer copy_async(const Src& src, Dst&& dst, stream_ref stream = {nullptr}) {
  return detail::erase_and_copy(
      src, dst, stream,
      detail::outlives_call<Dst> ? detail::completion::nothing : detail::completion::cpu_work);
}

/// With a temporary that owns its elements, it holds its caller for as long as the CPU has work.
template <class Src, class Dst>
  requires detail::writable_from<Dst, const Src> && (!detail::outlives_call<Src>)
[[nodiscard]] transfer copy_async(const Src&& src, Dst&& dst, stream_ref stream = {nullptr}) {
  return detail::erase_and_copy(src, dst, stream, detail::completion::cpu_work);
}

/// `copy` for raw pointers to any memory.
template <detail::stream_zero Zero = detail::callers_stream_zero>
void copy_bytes(const void* src, void* dst, std::size_t bytes) {
  detail::copy_bytes(src, dst, bytes, stream_ref(nullptr, Zero).get(),
                     detail::completion::everything);
}

inline void copy_bytes(const void* src, void* dst, std::size_t bytes, stream_ref stream) {
  detail::copy_bytes(src, dst, bytes, stream.get(), detail::completion::host_memory);
}

}  // namespace ferry
