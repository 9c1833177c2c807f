#pragma once

#include "plan/shape.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>

namespace ferry::detail {

/// Device and managed memory is reserved in aligned frames of this size, so a frame that holds
/// pageable memory holds none of it. An address that is not in use proves nothing.
inline constexpr std::size_t device_frame_bytes = std::size_t{2} << 20U;

/// Never 0, which can then mark an empty entry of a cache.
[[nodiscard]] inline std::uintptr_t frame_of(const std::byte* address) noexcept {
  return reinterpret_cast<std::uintptr_t>(address) / device_frame_bytes + 1;
}

/// The addresses from `begin` up to `end`. It starts out empty, and meets nothing.
struct interval {
  std::uintptr_t begin = std::numeric_limits<std::uintptr_t>::max();
  std::uintptr_t end = 0;

  [[nodiscard]] static interval of(std::span<const std::byte> memory) {
    const auto first = reinterpret_cast<std::uintptr_t>(memory.data());
    return {first, first + memory.size()};
  }

  [[nodiscard]] bool meets(interval other) const { return begin < other.end && other.begin < end; }
  void include(interval other) { *this = {std::min(begin, other.begin), std::max(end, other.end)}; }

  /// With these addresses on both sides.
  [[nodiscard]] piece as_piece() const {
    auto* data = reinterpret_cast<std::byte*>(begin);  // NOLINT(performance-no-int-to-ptr)
    return {data, data, static_cast<std::ptrdiff_t>(end - begin)};
  }
};

/// The least interval that holds one side of a piece.
[[nodiscard]] inline interval hull_of(const piece& part, side which) {
  const reach touched = reach_of(part, which);
  const std::byte* base = part.address(which);
  return {reinterpret_cast<std::uintptr_t>(base + touched.low),
          reinterpret_cast<std::uintptr_t>(base + touched.high)};
}

/// Whether no two meet. None may be empty. It sorts them.
[[nodiscard]] inline bool apart_when_sorted(std::span<interval> all) {
  std::ranges::sort(all, {}, &interval::begin);
  return std::ranges::adjacent_find(all, &interval::meets) == all.end();
}

}  // namespace ferry::detail
