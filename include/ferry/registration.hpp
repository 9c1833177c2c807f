#pragma once

#include <ferry/detail/buffer.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/pin_flags.hpp>

#include <cstddef>
#include <ranges>

namespace ferry {

/// Pins host memory that you already have, until the registration is destroyed.
///
/// The memory must outlive it. Destruction waits for the work queued on every stream. Pinning
/// costs more than one staged `copy`, so it pays for memory that is copied many times.
class FERRY_API registration {
 public:
  registration() = default;

  /// @throws invalid_argument if the range is not ordinary host memory, or overlaps another
  ///         registration; out_of_memory past the pinned budget.
  registration(const void* data, std::size_t bytes, pin_flags flags = pin_flags::none);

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
