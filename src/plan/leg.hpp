#pragma once

#include "plan/shape.hpp"

#include <algorithm>
#include <forward_list>
#include <optional>
#include <span>
#include <vector>

namespace ferry::detail {

/// Half of a staged copy. The copy's bytes cross as one dense sequence, the wire: one leg reads
/// the source onto it, and the other writes it to the destination.
class leg {
 public:
  /// `memory` says which side of each piece the leg keeps. The wire walks the `lead` side in
  /// memory order, or without one follows the pieces' own loops. Pieces that touch end to end
  /// are joined only in `one_allocation`, since a DMA cannot span two.
  leg(std::span<const piece> pieces, side memory, std::optional<side> lead, bool one_allocation);

  [[nodiscard]] std::ptrdiff_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] side memory_side() const noexcept { return memory_; }

  /// The memory, if it is one contiguous range in wire order; otherwise null.
  [[nodiscard]] std::byte* dense() const noexcept {
    return parts_.size() == 1 && parts_.front().strided == nullptr ? parts_.front().memory
                                                                   : nullptr;
  }

  /// Calls `visit(piece)` for the copies that move `range` of the wire, which lies at `wire`.
  template <class Visit>
  void for_each_piece(byte_range range, std::byte* wire, Visit&& visit) const {
    auto next = std::ranges::upper_bound(parts_, range.first, {}, &part::wire_offset);
    while (range.count > 0) {
      const part& current = *(next - 1);
      const std::ptrdiff_t end = next == parts_.end() ? bytes_ : next->wire_offset;
      const byte_range within{range.first - current.wire_offset,
                              std::min(range.count, end - range.first)};
      if (current.strided == nullptr || within.count == end - current.wire_offset) {
        visit(oriented(current.memory + within.first, wire, within.count, current.strided));
        wire += within.count;
      } else {
        for_each_box(*current.strided, within, [&](const box& each) {
          const std::ptrdiff_t offset = memory_ == side::src ? each.src_offset : each.dst_offset;
          const std::ptrdiff_t count = each.form.bytes();
          visit(oriented(current.memory + offset, wire, count,
                         each.form.rank == 0 ? nullptr : &each.form));
          wire += count;
        });
      }
      range = {range.first + within.count, range.count - within.count};
      next += next == parts_.end() ? 0 : 1;
    }
  }

 private:
  struct part {
    std::byte* memory;
    std::ptrdiff_t wire_offset;
    const shape* strided;
  };

  [[nodiscard]] piece oriented(std::byte* memory, std::byte* wire, std::ptrdiff_t bytes,
                               const shape* strided) const noexcept {
    return memory_ == side::src ? piece{memory, wire, bytes, strided}
                                : piece{wire, memory, bytes, strided};
  }

  side memory_;
  std::ptrdiff_t bytes_ = 0;
  std::vector<part> parts_;
  std::forward_list<shape> shapes_;
};

}  // namespace ferry::detail
