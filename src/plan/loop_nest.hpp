#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

namespace ferry::detail {

/// How many axes longer than 1 a copy may have. More would need over 2^32 elements.
inline constexpr int max_rank = 32;

enum class side : unsigned char { src, dst };

inline constexpr std::array both_sides{side::src, side::dst};

[[nodiscard]] constexpr side opposite(side which) noexcept {
  return which == side::src ? side::dst : side::src;
}

[[nodiscard]] constexpr const char* name_of(side which) noexcept {
  return which == side::src ? "source" : "destination";
}

/// One value for the source of a copy, and one for its destination.
template <class T>
struct per_side {
  T src{};
  T dst{};

  [[nodiscard]] T& operator[](side which) noexcept { return which == side::src ? src : dst; }
  [[nodiscard]] const T& operator[](side which) const noexcept {
    return which == side::src ? src : dst;
  }
  friend bool operator==(const per_side&, const per_side&) = default;
};

/// One loop of a copy. Strides count bytes.
struct axis {
  std::ptrdiff_t extent;
  std::ptrdiff_t src_stride;
  std::ptrdiff_t dst_stride;

  [[nodiscard]] std::ptrdiff_t stride(side which) const noexcept {
    return which == side::src ? src_stride : dst_stride;
  }
  friend bool operator==(const axis&, const axis&) = default;
};

/// Nested loops over both sides of a copy. Each iteration of the innermost moves one run, which is
/// `run` contiguous bytes.
struct loop_nest {
  std::ptrdiff_t run = 0;
  int rank = 0;
  /// Outermost first.
  std::array<axis, max_rank> all_axes{};

  [[nodiscard]] std::span<const axis> axes() const noexcept {
    return {all_axes.data(), static_cast<std::size_t>(rank)};
  }
  [[nodiscard]] std::span<axis> axes() noexcept {
    return {all_axes.data(), static_cast<std::size_t>(rank)};
  }
  void push(const axis& inner) noexcept { all_axes[static_cast<std::size_t>(rank++)] = inner; }

  [[nodiscard]] std::ptrdiff_t runs() const noexcept;
  [[nodiscard]] std::ptrdiff_t bytes() const noexcept { return runs() * run; }

  friend bool operator==(const loop_nest& a, const loop_nest& b) {
    return a.run == b.run && std::ranges::equal(a.axes(), b.axes());
  }
};

/// A loop nest, and how far its first run lies from each side's base address.
struct box {
  std::ptrdiff_t src_offset = 0;
  std::ptrdiff_t dst_offset = 0;
  loop_nest loops;

  [[nodiscard]] std::ptrdiff_t offset(side which) const noexcept {
    return which == side::src ? src_offset : dst_offset;
  }
};

/// One copy between two addresses: `bytes` contiguous bytes, or the runs that `strided` visits.
struct piece {
  const std::byte* src;
  std::byte* dst;
  std::ptrdiff_t bytes;
  const loop_nest* strided = nullptr;

  [[nodiscard]] const std::byte* address(side which) const noexcept {
    return which == side::src ? src : dst;
  }
};

/// The piece that `part` describes. It borrows the box's loops.
[[nodiscard]] piece piece_of(const std::byte* src, std::byte* dst, const box& part) noexcept;

/// Drops axes of length 1, and joins neighbours that are contiguous on both sides. The order in
/// which bytes are visited stays.
[[nodiscard]] loop_nest merged(const loop_nest& loops) noexcept;

/// The same copy, with its axes flipped, sorted and merged so that it visits the `lead` side in
/// the order of its addresses.
[[nodiscard]] box ordered_by(const loop_nest& loops, side lead) noexcept;

/// `loops` with one side replaced by dense memory, which it fills in the order of the loops.
[[nodiscard]] loop_nest with_dense_side(loop_nest loops, side which) noexcept;

/// Calls `visit(src_offset, dst_offset)` for every iteration of the loops over `axes`.
template <class Visit>
void for_each_offset(std::span<const axis> axes, Visit&& visit, std::ptrdiff_t src = 0,
                     std::ptrdiff_t dst = 0) {
  if (axes.empty()) {
    visit(src, dst);
    return;
  }
  const axis outer = axes.front();
  for (std::ptrdiff_t index = 0; index < outer.extent; ++index) {
    for_each_offset(axes.subspan(1), visit, src + index * outer.src_stride,
                    dst + index * outer.dst_stride);
  }
}

/// Bytes [first, first + count) of a copy, counted in the order of its loops.
struct byte_range {
  std::ptrdiff_t first;
  std::ptrdiff_t count;
};

/// The largest box at the start of `range`, which must not be empty.
[[nodiscard]] box leading_box(const loop_nest& loops, byte_range range) noexcept;

/// Covers `range` with at most 2 * rank + 1 boxes, in order.
template <class Visit>
void for_each_box(const loop_nest& loops, byte_range range, Visit&& visit) {
  while (range.count > 0) {
    const box part = leading_box(loops, range);
    visit(part);
    const std::ptrdiff_t covered = part.loops.bytes();
    range = {range.first + covered, range.count - covered};
  }
}

}  // namespace ferry::detail
