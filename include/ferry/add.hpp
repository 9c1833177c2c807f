#pragma once

#include <ferry/as_view.hpp>
#include <ferry/copy.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/detail/number_type.hpp>
#include <ferry/detail/operand.hpp>
#include <ferry/stream.hpp>

namespace ferry {
namespace detail {

FERRY_API void add(const layout& a, const layout& b, const layout& c, number_type type,
                   cudaStream_t stream, completion until);

template <class A, class B, class C>
concept addable = like_operands<A, B, C> && number<value_of<C>>;

template <class A, class B, class C>
void erase_and_add(A& a, B& b, C& c, stream_ref stream, completion until) {
  add(layout_of(as_view(a)), layout_of(as_view(b)), layout_of(as_view(c)),
      number_type_of<value_of<C>>, stream.get(), until);
}

}  // namespace detail

/// Sets `c` to `a + b` on the GPU, after the work queued on the default stream, and waits for it.
///
/// The operands share one element type: `float`, `double`, or an integer of 32 or 64 bits. Integers
/// wrap around. Each operand may be in any memory and have any strides; those on the host are
/// streamed through the GPU in pieces. `c` may be `a` or `b` itself. To broadcast an input, give it
/// a stride of 0.
///
/// @throws invalid_argument if the shapes differ, or `c` partly overlaps an input; nothing is
///         written.
template <class A, class B, class C, detail::stream_zero Zero = detail::callers_stream_zero>
  requires detail::addable<A, B, C>
void add(const A& a, const B& b, C&& c) {
  detail::erase_and_add(a, b, c, {nullptr, Zero}, detail::completion::everything);
}

/// Sets `c` to `a + b`, after the work queued on `stream`.
///
/// On return ferry has finished with host and managed memory. A sum of device arrays may still be
/// running, and a graph can capture it. Operands and errors are those of `add(a, b, c)`.
template <class A, class B, class C>
  requires detail::addable<A, B, C>
void add(const A& a, const B& b, C&& c, stream_ref stream) {
  detail::erase_and_add(a, b, c, stream, detail::completion::host_memory);
}

}  // namespace ferry
