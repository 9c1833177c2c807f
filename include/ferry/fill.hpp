#pragma once

#include <ferry/as_view.hpp>
#include <ferry/copy.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/detail/operand.hpp>
#include <ferry/stream.hpp>

#include <memory>
#include <type_traits>

namespace ferry {
namespace detail {

FERRY_API void fill(const layout& dst, const void* value, cudaStream_t stream, completion until);

template <class Dst>
concept fillable = viewable<Dst> && !std::is_const_v<typename view_of<Dst>::element_type>;

}  // namespace detail

/// Sets every element of `dst`, in any memory, to `value`, and waits for it. Gaps keep their bytes.
template <detail::fillable Dst, detail::stream_zero Zero = detail::callers_stream_zero>
void fill(Dst&& dst, const typename detail::view_of<Dst>::value_type& value) {
  detail::fill(detail::layout_of(as_view(dst)), std::addressof(value),
               stream_ref(nullptr, Zero).get(), detail::completion::everything);
}

/// Fills in the order of `stream`. On return ferry has finished with host and managed memory.
template <detail::fillable Dst>
void fill(Dst&& dst, const typename detail::view_of<Dst>::value_type& value, stream_ref stream) {
  detail::fill(detail::layout_of(as_view(dst)), std::addressof(value), stream.get(),
               detail::completion::host_memory);
}

}  // namespace ferry
