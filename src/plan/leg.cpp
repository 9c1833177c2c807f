#include "plan/leg.hpp"

#include <ferry/detail/operand.hpp>

namespace ferry::detail {

leg::leg(piece_range pieces, side memory, std::optional<side> lead, bool one_allocation)
    : memory_(memory) {
  if (const series* all = pieces.whole_series()) {
    take_series(*all, lead, one_allocation);
  } else {
    take_each(pieces, lead, one_allocation);
  }
}

box leg::along_wire(const piece& each, std::optional<side> lead) const {
  if (each.strided == nullptr) {
    return {.form = {.run = each.bytes}};
  }
  box ordered = lead ? ordered_by(*each.strided, *lead) : box{.form = *each.strided};
  ordered.form = with_dense_side(ordered.form, opposite(memory_));
  return ordered;
}

const shape* leg::keep(const shape& form) {
  return form.rank == 0 ? nullptr : &shapes_.emplace_front(form);
}

void leg::take_each(piece_range pieces, std::optional<side> lead, bool one_allocation) {
  // Neighbouring pieces mostly share one shape, which is then converted once.
  const shape* converted = nullptr;
  const shape* kept = nullptr;
  std::ptrdiff_t offset = 0;
  const std::byte* dense_end = nullptr;
  for (const piece each : pieces) {
    if (each.strided != converted) {
      converted = each.strided;
      const box walk = along_wire(each, lead);
      kept = keep(walk.form);
      offset = walk.offset(memory_);
    }
    std::byte* start = erase_pointer(each.address(memory_)) + offset;
    if (kept != nullptr || start != dense_end || !one_allocation) {
      // A dense side stays one part, and any other mostly has one for each piece.
      parts_.reserve(parts_.empty() ? 1 : static_cast<std::size_t>(pieces.size()));
      parts_.push_back({start, bytes_, kept});
    }
    dense_end = kept == nullptr ? start + each.bytes : nullptr;
    bytes_ += each.bytes;
  }
}

void leg::take_series(const series& all, std::optional<side> lead, bool one_allocation) {
  bytes_ = all.count * all.bytes_each;
  const box walk = along_wire(all[0], lead);
  block_starts starts = memory_ == side::src ? all.src : all.dst;
  starts.offset += walk.offset(memory_);
  if (!starts.evenly_spaced() || !one_allocation || walk.form.rank == max_rank) {
    blocks_ = {starts, all.bytes_each, keep(walk.form), one_allocation && walk.form.rank == 0};
    return;
  }
  shape joined{.run = walk.form.run};
  joined.push({all.count, starts.stride, starts.stride});
  for (const axis& inner : walk.form.axes()) {
    joined.push(inner);
  }
  parts_.push_back({starts[0], 0, keep(with_dense_side(joined, opposite(memory_)))});
}

}  // namespace ferry::detail
