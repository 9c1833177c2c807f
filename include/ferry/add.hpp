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

/// Sets `c` to `a + b` on the GPU, and waits for it. Integers wrap around.
///
/// Each operand may be in any memory and have any strides; those on the host are streamed through
/// the GPU in pieces. `c` may be `a` or `b` itself.
///
/// @throws invalid_argument if the shapes differ, or `c` partly overlaps an input; nothing is
///         written.
template <class A, class B, class C, detail::stream_zero Zero = detail::callers_stream_zero>
  requires detail::addable<A, B, C>
void add(const A& a, const B& b, C&& c) {
  detail::erase_and_add(a, b, c, {nullptr, Zero}, detail::completion::everything);
}

/// Adds in the order of `stream`. On return ferry has finished with host and managed memory.
template <class A, class B, class C>
  requires detail::addable<A, B, C>
void add(const A& a, const B& b, C&& c, stream_ref stream) {
  detail::erase_and_add(a, b, c, stream, detail::completion::host_memory);
}

}  // namespace ferry
