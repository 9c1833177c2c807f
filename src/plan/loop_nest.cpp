#include "plan/loop_nest.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <ranges>
#include <utility>

namespace ferry::detail {
namespace {

bool steps_over(std::ptrdiff_t outer_stride, std::ptrdiff_t inner_stride,
                std::ptrdiff_t inner_extent) {
  std::ptrdiff_t span = 0;
  return !__builtin_mul_overflow(inner_stride, inner_extent, &span) && span == outer_stride;
}

}  // namespace

std::ptrdiff_t loop_nest::runs() const noexcept {
  std::ptrdiff_t count = 1;
  for (const axis& each : axes()) {
    count *= each.extent;
  }
  return count;
}

piece piece_of(const std::byte* src, std::byte* dst, const box& part) noexcept {
  return {src + part.src_offset, dst + part.dst_offset, part.loops.bytes(),
          part.loops.rank == 0 ? nullptr : &part.loops};
}

loop_nest merged(const loop_nest& loops) noexcept {
  loop_nest result{.run = loops.run};
  for (const axis& inner : loops.axes()) {
    if (inner.extent == 1) {
      continue;
    }
    axis* outer = result.rank == 0 ? nullptr : &result.axes().back();
    if (outer != nullptr && steps_over(outer->src_stride, inner.src_stride, inner.extent) &&
        steps_over(outer->dst_stride, inner.dst_stride, inner.extent)) {
      *outer = {outer->extent * inner.extent, inner.src_stride, inner.dst_stride};
    } else {
      result.push(inner);
    }
  }
  if (result.rank > 0) {
    const axis innermost = result.axes().back();
    if (innermost.src_stride == result.run && innermost.dst_stride == result.run) {
      result.run *= innermost.extent;
      --result.rank;
    }
  }
  return result;
}

box ordered_by(const loop_nest& loops, side lead) noexcept {
  box result{.loops = loops};
  for (axis& each : result.loops.axes()) {
    const std::ptrdiff_t deciding = each.stride(lead) != 0 ? each.stride(lead) : each.dst_stride;
    if (deciding < 0) {
      result.src_offset += (each.extent - 1) * each.src_stride;
      result.dst_offset += (each.extent - 1) * each.dst_stride;
      each = {each.extent, -each.src_stride, -each.dst_stride};
    }
  }
  // A broadcast axis goes outermost, which leaves the longest runs inside it.
  std::ranges::sort(result.loops.axes(), std::ranges::greater(), [lead](const axis& each) {
    const std::ptrdiff_t stride = each.stride(lead);
    return std::pair(stride == 0 ? std::numeric_limits<std::ptrdiff_t>::max() : stride,
                     std::abs(each.dst_stride));
  });
  result.loops = merged(result.loops);
  return result;
}

loop_nest with_dense_side(loop_nest loops, side which) noexcept {
  std::ptrdiff_t stride = loops.run;
  const std::span<axis> axes = loops.axes();
  for (axis& each : std::views::reverse(axes)) {
    (which == side::src ? each.src_stride : each.dst_stride) = stride;
    stride *= each.extent;
  }
  return merged(loops);
}

box leading_box(const loop_nest& loops, byte_range range) noexcept {
  box result;
  std::ptrdiff_t step = loops.bytes();
  std::ptrdiff_t within = range.first;
  const std::span<const axis> axes = loops.axes();
  for (std::size_t level = 0; level < axes.size(); ++level) {
    const axis& each = axes[level];
    step /= each.extent;
    const std::ptrdiff_t index = within / step;
    within %= step;
    result.src_offset += index * each.src_stride;
    result.dst_offset += index * each.dst_stride;
    if (within == 0 && range.count >= step) {
      result.loops.run = loops.run;
      const std::ptrdiff_t steps = std::min(range.count / step, each.extent - index);
      if (steps > 1) {
        result.loops.push({steps, each.src_stride, each.dst_stride});
      }
      for (const axis& inner : axes.subspan(level + 1)) {
        result.loops.push(inner);
      }
      return result;
    }
  }
  result.src_offset += within;
  result.dst_offset += within;
  result.loops.run = std::min(range.count, loops.run - within);
  return result;
}

}  // namespace ferry::detail
