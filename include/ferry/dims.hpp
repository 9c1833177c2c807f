#pragma once

#include <ferry/detail/config.hpp>

#include <array>
#include <concepts>
#include <cstddef>

namespace ferry {

/// One number for each axis: extents, strides or a position. Written as `{rows, cols}`.
template <int Rank>
class dims {
  static_assert(Rank >= 0);

 public:
  /// Zero for every axis.
  constexpr dims() = default;

  /// Takes one integer for each axis.
  template <std::integral... Values>
    requires(sizeof...(Values) == Rank && Rank > 0)
  FERRY_HOST_DEVICE constexpr dims(Values... values) noexcept
      : values_{static_cast<std::ptrdiff_t>(values)...} {}

  /// Copies the integers of a `std::array`.
  template <std::integral Value>
  constexpr dims(const std::array<Value, static_cast<std::size_t>(Rank)>& values) noexcept {
    for (int axis = 0; axis != Rank; ++axis) {
      values_[axis] = static_cast<std::ptrdiff_t>(values[static_cast<std::size_t>(axis)]);
    }
  }

  /// The number for `axis`, to read or assign. The axis is unchecked.
  FERRY_HOST_DEVICE constexpr std::ptrdiff_t& operator[](int axis) noexcept {
    return values_[axis];
  }

  /// The number for `axis`, which is unchecked.
  FERRY_HOST_DEVICE constexpr std::ptrdiff_t operator[](int axis) const noexcept {
    return values_[axis];
  }

  /// The address of the `Rank` numbers, which are contiguous.
  [[nodiscard]] FERRY_HOST_DEVICE constexpr const std::ptrdiff_t* data() const noexcept {
    return values_;
  }

  /// Whether the numbers are equal on every axis.
  friend FERRY_HOST_DEVICE constexpr bool operator==(const dims& a, const dims& b) noexcept {
    for (int axis = 0; axis != Rank; ++axis) {
      if (a[axis] != b[axis]) {
        return false;
      }
    }
    return true;
  }

 private:
  // Not std::array, whose members kernels can call only with --expt-relaxed-constexpr.
  std::ptrdiff_t values_[Rank > 0 ? Rank : 1]{};
};

}  // namespace ferry
