#pragma once

#include "plan/piece_range.hpp"

#include <algorithm>
#include <forward_list>
#include <optional>
#include <utility>
#include <vector>

namespace ferry::detail {

/// Half of a staged copy. The copy's bytes cross as one dense sequence, the wire: one leg reads
/// the source onto it, and the other writes it to the destination.
class leg {
 public:
  /// `memory` says which side of each piece the leg keeps. The wire walks the `lead` side in
  /// memory order, or without one follows the pieces' own loops. Pieces that touch end to end
  /// are joined only in `one_allocation`, since a DMA cannot span two.
  ///
  /// It borrows whatever a series does.
  leg(piece_range pieces, side memory, std::optional<side> lead, bool one_allocation);

  [[nodiscard]] std::ptrdiff_t bytes() const noexcept { return bytes_; }

  /// The memory, if it is one contiguous range in wire order; otherwise null.
  [[nodiscard]] std::byte* dense() const noexcept {
    return parts_.size() == 1 && parts_.front().strided == nullptr ? parts_.front().memory
                                                                   : nullptr;
  }

  /// Calls `visit(piece)` for the copies that move `range` of the wire, which lies at `wire`.
  template <class Visit>
  void for_each_piece(byte_range range, std::byte* wire, Visit&& visit) const {
    if (blocks_ && blocks_->joinable) {
      for_each_stretch(*blocks_, range, wire, visit);
      return;
    }
    for (std::ptrdiff_t index = part_holding(range.first); range.count > 0; ++index) {
      const part current = part_at(index);
      const std::ptrdiff_t end = end_of_part(index);
      const byte_range within{range.first - current.wire_offset,
                              std::min(range.count, end - range.first)};
      if (current.strided == nullptr || within.count == end - current.wire_offset) {
        visit(oriented(current.memory + within.first, wire, within.count, current.strided));
        wire += within.count;
      } else {
        for_each_box(*current.strided, within, [&](const box& each) {
          const std::ptrdiff_t count = each.form.bytes();
          visit(oriented(current.memory + each.offset(memory_), wire, count,
                         each.form.rank == 0 ? nullptr : &each.form));
          wire += count;
        });
      }
      range = {range.first + within.count, range.count - within.count};
    }
  }

 private:
  struct part {
    std::byte* memory;
    std::ptrdiff_t wire_offset;
    const shape* strided;
  };

  struct equal_parts {
    block_starts starts;
    std::ptrdiff_t bytes_each;
    const shape* strided;
    /// Whether they are contiguous, and may be copied as one where they touch.
    bool joinable;
  };

  template <class Visit>
  void for_each_stretch(const equal_parts& all, byte_range range, std::byte* wire,
                        Visit& visit) const {
    const std::ptrdiff_t each = all.bytes_each;
    std::ptrdiff_t index = range.first / each;
    std::byte* start = all.starts[index] + range.first % each;
    std::ptrdiff_t count = each - range.first % each;
    for (; count < range.count; count += each) {
      if (std::byte* next = all.starts[++index]; next != start + count) {
        visit(oriented(std::exchange(start, next), wire, count, nullptr));
        wire += count;
        range.count -= std::exchange(count, 0);
      }
    }
    visit(oriented(start, wire, range.count, nullptr));
  }

  void take_each(piece_range pieces, std::optional<side> lead, bool one_allocation);
  void take_series(const series& all, std::optional<side> lead, bool one_allocation);
  /// The piece's shape, with the wire in place of its other side.
  [[nodiscard]] box along_wire(const piece& each, std::optional<side> lead) const;
  const shape* keep(const shape& form);

  [[nodiscard]] std::ptrdiff_t part_holding(std::ptrdiff_t wire_offset) const {
    if (blocks_) {
      return wire_offset / blocks_->bytes_each;
    }
    return std::ranges::upper_bound(parts_, wire_offset, {}, &part::wire_offset) - parts_.begin() -
           1;
  }

  [[nodiscard]] part part_at(std::ptrdiff_t index) const {
    return blocks_ ? part{blocks_->starts[index], index * blocks_->bytes_each, blocks_->strided}
                   : parts_[static_cast<std::size_t>(index)];
  }

  [[nodiscard]] std::ptrdiff_t end_of_part(std::ptrdiff_t index) const {
    if (blocks_) {
      return (index + 1) * blocks_->bytes_each;
    }
    return index + 1 == std::ssize(parts_) ? bytes_ : part_at(index + 1).wire_offset;
  }

  [[nodiscard]] piece oriented(std::byte* memory, std::byte* wire, std::ptrdiff_t bytes,
                               const shape* strided) const noexcept {
    return memory_ == side::src ? piece{memory, wire, bytes, strided}
                                : piece{wire, memory, bytes, strided};
  }

  side memory_;
  std::ptrdiff_t bytes_ = 0;
  /// Only one of these two is in use.
  std::vector<part> parts_;
  std::optional<equal_parts> blocks_;
  std::forward_list<shape> shapes_;
};

}  // namespace ferry::detail
