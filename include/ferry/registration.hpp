#pragma once

#include <ferry/detail/buffer.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/pin_flags.hpp>

#include <cstddef>
#include <ranges>

namespace ferry {

/// Pins host memory that you already have, until the registration is destroyed. Move-only.
///
/// The memory must outlive the registration, whose destructor waits for the work queued on every
/// stream. Pinning costs more than one staged `copy`, so it pays for memory that is copied many
/// times. Two registrations may share a page, but no byte.
class FERRY_API registration {
 public:
  /// A registration that pins nothing.
  registration() = default;

  /// Pins the `bytes` bytes at `data`. Memory that cannot be written needs `pin_flags::read_only`.
  ///
  /// @throws invalid_argument if the range is not ordinary host memory or overlaps another
  ///         registration, or for `pin_flags::write_combined`.
  /// @throws out_of_memory past the pinned budget.
  /// @throws cuda_error if the driver cannot pin the range.
  registration(const void* data, std::size_t bytes, pin_flags flags = pin_flags::none);

  /// Pins the elements of a contiguous range, such as a `std::vector`, with the same errors. The
  /// container must not reallocate while it is pinned.
  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range>
  explicit registration(Range&& range, pin_flags flags = pin_flags::none)
      : registration(std::ranges::data(range),
                     std::ranges::size(range) * sizeof(std::ranges::range_value_t<Range>), flags) {}

  /// The address that kernels use for the range's first byte.
  ///
  /// @throws invalid_argument without `pin_flags::mapped`.
  [[nodiscard]] void* device_data() const;

 private:
  detail::buffer pinned_;
};

}  // namespace ferry
