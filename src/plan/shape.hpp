#pragma once

#include <array>
#include <cstddef>
#include <span>

namespace ferry::detail {

/// Axes longer than 1 that one copy may have. More would need over 2^32 elements.
inline constexpr int max_rank = 32;

enum class side : unsigned char { src, dst };

[[nodiscard]] constexpr side opposite(side which) noexcept {
  return which == side::src ? side::dst : side::src;
}

[[nodiscard]] constexpr const char* name_of(side which) noexcept {
  return which == side::src ? "source" : "destination";
}

struct axis {
  std::ptrdiff_t extent;
  std::ptrdiff_t src_stride;
  std::ptrdiff_t dst_stride;

  [[nodiscard]] std::ptrdiff_t stride(side which) const noexcept {
    return which == side::src ? src_stride : dst_stride;
  }
  friend bool operator==(const axis&, const axis&) = default;
};

/// A loop nest over both sides of a copy. Each turn moves `run` contiguous bytes.
struct shape {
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
};

/// A shape, and where its first run lies from each side's base address.
struct box {
  std::ptrdiff_t src_offset = 0;
  std::ptrdiff_t dst_offset = 0;
  shape form;

  [[nodiscard]] std::ptrdiff_t offset(side which) const noexcept {
    return which == side::src ? src_offset : dst_offset;
  }
};

/// One copy: `bytes` contiguous bytes, or those that `strided` walks.
struct piece {
  const std::byte* src;
  std::byte* dst;
  std::ptrdiff_t bytes;
  const shape* strided = nullptr;

  [[nodiscard]] const std::byte* address(side which) const noexcept {
    return which == side::src ? src : dst;
  }
};

/// The piece that `part` describes. It borrows the box's shape.
[[nodiscard]] piece piece_of(const std::byte* src, std::byte* dst, const box& part) noexcept;

/// The bytes that one side touches lie in [base + low, base + high).
struct reach {
  std::ptrdiff_t low;
  std::ptrdiff_t high;
};
[[nodiscard]] reach reach_of(const shape& form, side which) noexcept;
[[nodiscard]] inline reach reach_of(const piece& part, side which) noexcept {
  return part.strided == nullptr ? reach{0, part.bytes} : reach_of(*part.strided, which);
}

/// Drops axes of length 1 and joins those that are contiguous on both sides. Keeps the order.
[[nodiscard]] shape merged(const shape& form) noexcept;

/// The same copy, flipped, sorted and merged so that it walks `lead` forwards through memory.
[[nodiscard]] box ordered_by(const shape& form, side lead) noexcept;

/// `form` with one side replaced by dense memory, in the order of the loops.
[[nodiscard]] shape with_dense_side(shape form, side which) noexcept;

/// Calls `visit(src_offset, dst_offset)` for every turn of the loops over `axes`.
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

/// Bytes [first, first + count) of a shape, counted in the order of its loops.
struct byte_range {
  std::ptrdiff_t first;
  std::ptrdiff_t count;
};

/// The largest box at the start of `range`, which must not be empty.
[[nodiscard]] box leading_box(const shape& form, byte_range range) noexcept;

/// Covers `range` with at most 2 * rank + 1 boxes, in order.
template <class Visit>
void for_each_box(const shape& form, byte_range range, Visit&& visit) {
  while (range.count > 0) {
    const box part = leading_box(form, range);
    visit(part);
    const std::ptrdiff_t covered = part.form.bytes();
    range = {range.first + covered, range.count - covered};
  }
}

}  // namespace ferry::detail
