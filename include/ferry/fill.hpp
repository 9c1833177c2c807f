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

/// Sets every element of `dst` to `value`, after the work queued on the default stream, and waits
/// for it.
///
/// `dst` is anything that `as_view` takes, in any memory and with any strides. Gaps between its
/// elements keep their bytes.
///
/// @throws invalid_argument if elements of `dst` overlap each other, as with a stride of 0.
template <detail::fillable Dst, detail::stream_zero Zero = detail::callers_stream_zero>
void fill(Dst&& dst, const typename detail::view_of<Dst>::value_type& value) {
  detail::fill(detail::layout_of(as_view(dst)), std::addressof(value),
               stream_ref(nullptr, Zero).get(), detail::completion::everything);
}

/// Sets every element of `dst` to `value`, after the work queued on `stream`.
///
/// On return ferry has finished with `value`, and with host and managed memory. A fill of device
/// memory may still be running. A graph can capture it if `value` has at most 128 bytes.
template <detail::fillable Dst>
void fill(Dst&& dst, const typename detail::view_of<Dst>::value_type& value, stream_ref stream) {
  detail::fill(detail::layout_of(as_view(dst)), std::addressof(value), stream.get(),
               detail::completion::host_memory);
}

}  // namespace ferry
