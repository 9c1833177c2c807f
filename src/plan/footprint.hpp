#pragma once

#include "plan/loop_nest.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>

namespace ferry::detail {

/// Where a byte lies: its address if it is in memory, and otherwise its offset in a file, a CUDA
/// array or a compressed array.
using position = std::uintptr_t;

[[nodiscard]] inline position position_of(const void* address) noexcept {
  return reinterpret_cast<position>(address);
}

/// Only for a position in memory.
[[nodiscard]] inline std::byte* address_at(position where) noexcept {
  return reinterpret_cast<std::byte*>(where);  // NOLINT(performance-no-int-to-ptr)
}

[[nodiscard]] constexpr position advanced(position where, std::ptrdiff_t bytes) noexcept {
  return where + static_cast<position>(bytes);
}

/// The positions from `begin` up to `end`. The default one is empty, and meets nothing.
struct interval {
  position begin = std::numeric_limits<position>::max();
  position end = 0;

  [[nodiscard]] bool empty() const noexcept { return end <= begin; }
  [[nodiscard]] std::size_t size() const noexcept { return end - begin; }
  [[nodiscard]] bool meets(interval other) const { return begin < other.end && other.begin < end; }
  void include(interval other) { *this = {std::min(begin, other.begin), std::max(end, other.end)}; }
};

/// The bytes that one side of a piece touches: runs of `run` bytes, the first at `start`, spaced
/// by that side's strides in `strided`. It borrows the loops.
struct footprint {
  position start;
  std::ptrdiff_t run;
  const loop_nest* strided = nullptr;
  side which = side::src;

  [[nodiscard]] static footprint of(const piece& part, side which) noexcept {
    return {position_of(part.address(which)),
            part.strided == nullptr ? part.bytes : part.strided->run, part.strided, which};
  }

  [[nodiscard]] std::span<const axis> axes() const noexcept {
    return strided == nullptr ? std::span<const axis>() : strided->axes();
  }
  [[nodiscard]] std::ptrdiff_t runs() const noexcept {
    return strided == nullptr ? 1 : strided->runs();
  }
  [[nodiscard]] std::ptrdiff_t bytes() const noexcept { return runs() * run; }

  [[nodiscard]] interval first_run() const noexcept { return {start, advanced(start, run)}; }

  /// The smallest interval that holds all its bytes.
  [[nodiscard]] interval bounds() const noexcept {
    interval all = first_run();
    for (const axis& each : axes()) {
      const std::ptrdiff_t span = (each.extent - 1) * each.stride(which);
      position& edge = span < 0 ? all.begin : all.end;
      edge = advanced(edge, span);
    }
    return all;
  }
};

}  // namespace ferry::detail
