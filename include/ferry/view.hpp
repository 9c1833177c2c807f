#pragma once

#include <ferry/detail/config.hpp>
#include <ferry/dims.hpp>
#include <ferry/space.hpp>

#include <concepts>
#include <cstddef>
#include <type_traits>

namespace ferry {
namespace detail {

[[noreturn]] FERRY_API void throw_out_of_range(const char* what, std::ptrdiff_t value,
                                               std::ptrdiff_t low, std::ptrdiff_t high);

/// Throws on the host, and stops a kernel, unless `low <= value <= high`.
FERRY_HOST_DEVICE inline void require_within([[maybe_unused]] const char* what,
                                             std::ptrdiff_t value, std::ptrdiff_t low,
                                             std::ptrdiff_t high) {
  if (value < low || value > high) {
#ifdef __CUDA_ARCH__
    __trap();
#else
    throw_out_of_range(what, value, low, high);
#endif
  }
}

#ifdef __CUDACC__
[[gnu::error("host code cannot index device memory; copy it, or index it in a kernel")]] void
index_device_memory_on_host();

/// `__device__` alone would not do: within a template, nvcc lets the host call such a function,
/// and the program then exits without a word.
__host__ __device__ __forceinline__ void require_kernel() noexcept {
#ifndef __CUDA_ARCH__
  index_device_memory_on_host();
#endif
}
#endif

/// Wraps around on overflow, which `copy` then reports from the extents.
FERRY_HOST_DEVICE constexpr std::ptrdiff_t wrapping_product(std::ptrdiff_t a,
                                                            std::ptrdiff_t b) noexcept {
  return static_cast<std::ptrdiff_t>(static_cast<std::size_t>(a) * static_cast<std::size_t>(b));
}

template <class From, class To>
concept adds_const = std::same_as<From, To> || std::same_as<const From, To>;

template <class M>
concept strided_mdspan = requires(const M& span) {
  { span.data_handle() } -> std::convertible_to<typename M::element_type*>;
  span.extent(0);
  requires M::is_always_strided();
};

}  // namespace detail

/// Elements of any layout in any memory, not owned: a pointer, extents and strides in bytes.
///
/// Strides may be negative, zero or in any order. Pass a view to a kernel by value, and keep its
/// memory alive while it is used. Indexing is unchecked. Slicing copies nothing and is checked: an
/// argument that is out of range throws `invalid_argument` on the host, and stops a kernel.
///
/// @tparam T A trivially copyable type, which is `const` for a read-only view.
/// @tparam Rank The number of axes.
/// @tparam Space The kind of memory, which decides what code may index the view. `copy` ignores it,
///         and asks the driver.
template <class T, int Rank, class Space = anywhere>
class view {
  static_assert(std::is_trivially_copyable_v<T>, "ferry moves only trivially copyable types");
  static_assert(detail::space<Space>, "Space is one of those in <ferry/space.hpp>");

 public:
  /// The type of the elements, with any `const`.
  using element_type = T;
  /// The type of the elements, without `const`.
  using value_type = std::remove_cv_t<T>;
  /// The number of axes.
  static constexpr int rank = Rank;

  /// A view with a null pointer, whose extents are all 0.
  constexpr view() = default;

  /// A dense, row-major view of the elements at `data`. The last axis is the fastest.
  FERRY_HOST_DEVICE constexpr view(T* data, dims<Rank> extents) noexcept
      : data_(data), extents_(extents) {
    std::ptrdiff_t stride = sizeof(T);
    for (int axis = Rank - 1; axis >= 0; --axis) {
      strides_[axis] = stride;
      stride = detail::wrapping_product(stride, extents[axis]);
    }
  }

  /// A view whose element (0, ..., 0) is at `data`, with `byte_strides[axis]` bytes from one
  /// element to the next along each axis.
  FERRY_HOST_DEVICE constexpr view(T* data, dims<Rank> extents, dims<Rank> byte_strides) noexcept
      : data_(data), extents_(extents), strides_(byte_strides) {}

  /// Converts a view by adding `const`, or by changing its space to or from `anywhere`. The
  /// conversion from `anywhere` is explicit, since nothing checks it.
  template <detail::adds_const<T> U, class From>
    requires(std::same_as<From, Space> || std::same_as<From, anywhere> ||
             std::same_as<Space, anywhere>)
  FERRY_HOST_DEVICE constexpr explicit(!std::same_as<From, Space> && !std::same_as<Space, anywhere>)
      view(const view<U, Rank, From>& other) noexcept
      : view(other.data(), other.extents(), other.strides()) {}

  /// The elements of a `cuda::std::mdspan` or `std::mdspan`. The conversion is explicit unless
  /// `Space` is `anywhere`. `to_mdspan` goes the other way.
  template <detail::strided_mdspan M>
    requires(M::rank() == Rank && detail::adds_const<typename M::element_type, T>)
  FERRY_HOST_DEVICE constexpr explicit(!std::same_as<Space, anywhere>) view(const M& span)
      : data_(span.data_handle()) {
    if constexpr (Rank > 0) {
      for (int axis = 0; axis != Rank; ++axis) {
        const auto index = static_cast<std::size_t>(axis);
        extents_[axis] = static_cast<std::ptrdiff_t>(span.extent(index));
        strides_[axis] = static_cast<std::ptrdiff_t>(span.stride(index)) * element_bytes;
      }
    }
  }

  /// The address of element (0, ..., 0).
  [[nodiscard]] FERRY_HOST_DEVICE constexpr T* data() const noexcept { return data_; }
  /// The length of each axis.
  [[nodiscard]] FERRY_HOST_DEVICE constexpr const dims<Rank>& extents() const noexcept {
    return extents_;
  }

  /// The number of bytes from one element to the next, along each axis.
  [[nodiscard]] FERRY_HOST_DEVICE constexpr const dims<Rank>& strides() const noexcept {
    return strides_;
  }

  /// The length of `axis`, which is unchecked.
  [[nodiscard]] FERRY_HOST_DEVICE constexpr std::ptrdiff_t extent(int axis) const noexcept {
    return extents_[axis];
  }

  /// The number of bytes from one element to the next along `axis`, which is unchecked.
  [[nodiscard]] FERRY_HOST_DEVICE constexpr std::ptrdiff_t stride(int axis) const noexcept {
    return strides_[axis];
  }

  /// The number of elements.
  [[nodiscard]] FERRY_HOST_DEVICE constexpr std::size_t size() const noexcept {
    std::size_t count = 1;
    for (int axis = 0; axis != Rank; ++axis) {
      count *= static_cast<std::size_t>(extents_[axis]);
    }
    return count;
  }

  /// Whether the view has no elements.
  [[nodiscard]] FERRY_HOST_DEVICE constexpr bool empty() const noexcept { return size() == 0; }

  /// The element at one index for each axis, as in `v(row, column)`. The indices are unchecked.
  ///
  /// Only kernels can index a view in `device_space`: in host code that does not compile.
  template <std::integral... Index>
    requires(sizeof...(Index) == Rank && detail::host_accessible<Space>)
  FERRY_HOST_DEVICE T& operator()(Index... index) const noexcept {
    return *address(index...);
  }

  /// The element at `index` of a one-axis view, under the rules of indexing with parentheses.
  FERRY_HOST_DEVICE T& operator[](std::ptrdiff_t index) const noexcept
    requires(Rank == 1 && detail::host_accessible<Space>)
  {
    return *address(index);
  }

#ifdef __CUDACC__
  /// @private The overload for `device_space`, which the reference describes with the one above.
  template <std::integral... Index>
    requires(sizeof...(Index) == Rank && !detail::host_accessible<Space>)
  FERRY_HOST_DEVICE T& operator()(Index... index) const noexcept {
    detail::require_kernel();
    return *address(index...);
  }

  /// @private The overload for `device_space`, likewise.
  template <std::integral Index>
    requires(Rank == 1 && !detail::host_accessible<Space>)
  FERRY_HOST_DEVICE T& operator[](Index index) const noexcept {
    detail::require_kernel();
    return *address(index);
  }
#endif

  /// Every `step`th position of `axis` from `begin` up to, but without, `end`. The step is at least
  /// 1, and no position is negative; use `reversed` to go backwards.
  [[nodiscard]] FERRY_HOST_DEVICE view slice(int axis, std::ptrdiff_t begin, std::ptrdiff_t end,
                                             std::ptrdiff_t step = 1) const {
    require_axis(axis);
    detail::require_within("the slice's end", end, 0, extents_[axis]);
    detail::require_within("the slice's start", begin, 0, end);
    detail::require_within("the slice's step", step, 1, largest);
    view part = *this;
    part.extents_[axis] = begin == end ? 0 : (end - begin - 1) / step + 1;
    part.strides_[axis] = detail::wrapping_product(strides_[axis], step);
    part.data_ = part.empty() ? data_ : moved_by(begin * strides_[axis]);
    return part;
  }

  /// The block of `extents` whose first element is at `origin`: a sub-matrix, for rank 2.
  [[nodiscard]] FERRY_HOST_DEVICE view block(dims<Rank> origin, dims<Rank> extents) const {
    view part = *this;
    for (int axis = 0; axis != Rank; ++axis) {
      detail::require_within("the block's origin", origin[axis], 0, extents_[axis]);
      detail::require_within("the block's extent", extents[axis], 0, extents_[axis] - origin[axis]);
      part = part.slice(axis, origin[axis], origin[axis] + extents[axis]);
    }
    return part;
  }

  /// One position of `axis`, which is dropped: a row (axis 0) or column (axis 1) of a matrix.
  [[nodiscard]] FERRY_HOST_DEVICE auto select(int axis, std::ptrdiff_t index) const
    requires(Rank > 0)
  {
    require_axis(axis);
    detail::require_within("the index", index, 0, extents_[axis] - 1);
    dims<Rank - 1> extents;
    dims<Rank - 1> strides;
    for (int kept = 0; kept != Rank - 1; ++kept) {
      extents[kept] = extents_[kept < axis ? kept : kept + 1];
      strides[kept] = strides_[kept < axis ? kept : kept + 1];
    }
    return view<T, Rank - 1, Space>(empty() ? data_ : moved_by(index * strides_[axis]), extents,
                                    strides);
  }

  /// The same elements with `axis` running backwards.
  [[nodiscard]] FERRY_HOST_DEVICE view reversed(int axis) const {
    require_axis(axis);
    view flipped = *this;
    flipped.data_ = empty() ? data_ : moved_by((extents_[axis] - 1) * strides_[axis]);
    flipped.strides_[axis] = -strides_[axis];
    return flipped;
  }

  /// The same elements with the axes in reverse order.
  [[nodiscard]] FERRY_HOST_DEVICE view transposed() const noexcept {
    view turned = *this;
    for (int axis = 0; axis != Rank; ++axis) {
      turned.extents_[axis] = extents_[Rank - 1 - axis];
      turned.strides_[axis] = strides_[Rank - 1 - axis];
    }
    return turned;
  }

  /// The same elements with the axes reordered: axis `i` of the result is axis `order[i]` of this
  /// view. `order` must name each axis once.
  [[nodiscard]] FERRY_HOST_DEVICE view permuted(dims<Rank> order) const {
    view turned = *this;
    dims<Rank> uses;
    for (int axis = 0; axis != Rank; ++axis) {
      require_axis(order[axis]);
      const int from = static_cast<int>(order[axis]);
      detail::require_within("the number of times an axis is named", ++uses[from], 1, 1);
      turned.extents_[axis] = extents_[from];
      turned.strides_[axis] = strides_[from];
    }
    return turned;
  }

 private:
  static constexpr std::ptrdiff_t element_bytes = sizeof(T);
  static constexpr auto largest = static_cast<std::ptrdiff_t>(~std::size_t{0} >> 1U);

  FERRY_HOST_DEVICE static void require_axis(std::ptrdiff_t axis) {
    detail::require_within("the axis", axis, 0, Rank - 1);
  }

  [[nodiscard]] FERRY_HOST_DEVICE T* moved_by(std::ptrdiff_t bytes) const noexcept {
    using byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<byte*>(data_) + bytes);
  }

  template <class... Index>
  [[nodiscard]] FERRY_HOST_DEVICE T* address(Index... index) const noexcept {
    std::ptrdiff_t bytes = 0;
    [[maybe_unused]] int axis = 0;
    ((bytes += static_cast<std::ptrdiff_t>(index) * strides_[axis++]), ...);
    return moved_by(bytes);
  }

  T* data_ = nullptr;
  dims<Rank> extents_;
  dims<Rank> strides_;
};

}  // namespace ferry
