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
enum class completion : unsigned char { everything, host_memory, nothing };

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
/// A dense copy between pinned and device memory returns at once. One that needs the CPU holds
/// the caller, and is refused while `stream` is being captured.
template <class Src, class Dst>
  requires detail::writable_from<Dst, const Src>
[[nodiscard]] transfer copy_async(const Src& src, Dst&& dst, stream_ref stream = {nullptr}) {
  return detail::erase_and_copy(src, dst, stream, detail::completion::nothing);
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
