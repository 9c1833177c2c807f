#include "plan/leg.hpp"

#include <ferry/detail/operand.hpp>

namespace ferry::detail {

leg::leg(std::span<const piece> pieces, side memory, std::optional<side> lead, bool one_allocation)
    : memory_(memory) {
  const side wire = memory == side::src ? side::dst : side::src;
  // Neighbouring pieces mostly share one shape, which is then converted once.
  const shape* converted = nullptr;
  const shape* kept = nullptr;
  std::ptrdiff_t offset = 0;
  const std::byte* dense_end = nullptr;
  for (const piece& each : pieces) {
    if (each.strided != converted) {
      converted = each.strided;
      kept = nullptr;
      offset = 0;
      if (converted != nullptr) {
        const box ordered = lead ? ordered_by(*converted, *lead) : box{.form = *converted};
        const shape form = with_dense_side(ordered.form, wire);
        kept = form.rank == 0 ? nullptr : &shapes_.emplace_front(form);
        offset = memory == side::src ? ordered.src_offset : ordered.dst_offset;
      }
    }
    std::byte* start = erase_pointer(each.address(memory)) + offset;
    if (kept != nullptr || start != dense_end || !one_allocation) {
      // A dense side stays one part, and any other mostly has one for each piece.
      parts_.reserve(parts_.empty() ? 1 : pieces.size());
      parts_.push_back({start, bytes_, kept});
    }
    dense_end = kept == nullptr ? start + each.bytes : nullptr;
    bytes_ += each.bytes;
  }
}

}  // namespace ferry::detail
