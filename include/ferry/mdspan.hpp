#pragma once

#include <ferry/detail/config.hpp>
#include <ferry/view.hpp>

#include <cuda/std/array>
#include <cuda/std/mdspan>

#include <cstddef>

namespace ferry {

/// The elements of `source` as a `cuda::std::mdspan` with `layout_stride`. Nothing is copied.
///
/// `<ferry/ferry.hpp>` declares this only where `<cuda/std/mdspan>` is on the include path.
///
/// @throws invalid_argument unless the stride of every axis longer than 1 is a positive multiple of
///         `sizeof(T)`. In a kernel, the kernel stops instead.
template <class T, int Rank, class Space>
[[nodiscard]] FERRY_HOST_DEVICE auto to_mdspan(const view<T, Rank, Space>& source) {
  using extents_type = cuda::std::dextents<std::ptrdiff_t, static_cast<std::size_t>(Rank)>;
  constexpr std::ptrdiff_t element_bytes = sizeof(T);
  cuda::std::array<std::ptrdiff_t, extents_type::rank()> extents{};
  cuda::std::array<std::ptrdiff_t, extents_type::rank()> strides{};
  for (int axis = 0; axis != Rank; ++axis) {
    const bool stride_matters = !source.empty() && source.extent(axis) > 1;
    const std::ptrdiff_t stride = stride_matters ? source.stride(axis) : element_bytes;
    detail::require_within("for an mdspan, the sign of a stride", (stride > 0) - (stride < 0), 1,
                           1);
    detail::require_within("for an mdspan, a stride modulo the element's size",
                           stride % element_bytes, 0, 0);
    extents[static_cast<std::size_t>(axis)] = source.extent(axis);
    strides[static_cast<std::size_t>(axis)] = stride / element_bytes;
  }
  return cuda::std::mdspan<T, extents_type, cuda::std::layout_stride>(
      source.data(),
      cuda::std::layout_stride::mapping<extents_type>(extents_type(extents), strides));
}

}  // namespace ferry
