#pragma once

namespace ferry {

/// How a `pinned_array` or a `registration` pins its memory. Combine flags with `|`.
enum class pin_flags : unsigned {
  /// Page-locked, with none of the properties below.
  none = 0,
  /// Pinned for every GPU.
  portable = 1,
  /// Kernels may read and write it in place, through `device_data()`.
  mapped = 2,
  /// For uploads only: the CPU reads it very slowly. Arrays only.
  write_combined = 4,
  /// The GPU only reads it, as a read-only file mapping requires. Registrations only.
  read_only = 8,
};

/// The flags of both `a` and `b`.
constexpr pin_flags operator|(pin_flags a, pin_flags b) noexcept {
  return static_cast<pin_flags>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

namespace detail {

constexpr bool has(pin_flags set, pin_flags flag) noexcept {
  return (static_cast<unsigned>(set) & static_cast<unsigned>(flag)) != 0;
}

}  // namespace detail
}  // namespace ferry
