#pragma once

#include "plan/piece_list.hpp"

#include <algorithm>
#include <forward_list>
#include <optional>
#include <utility>
#include <vector>

namespace ferry::detail {

/// Says where each byte of a packed copy belongs on one of its sides.
///
/// A staged copy moves its bytes as one dense sequence. The source's map says how to pack that
/// sequence, and the destination's how to unpack it. A map owns all that it needs.
class pack_map {
 public:
  /// The sequence holds the pieces in turn, each in the order of its addresses on the `lead` side.
  /// Pieces that touch are joined only in `one_allocation`, since a DMA cannot span two.
  pack_map(const piece_list& pieces, side which, side lead, bool one_allocation);
  pack_map(pack_map&&) = default;
  pack_map& operator=(pack_map&&) = default;
  ~pack_map() = default;

  [[nodiscard]] std::ptrdiff_t bytes() const noexcept { return bytes_; }

  /// Where the side starts, if it is one contiguous range in the sequence's own order.
  [[nodiscard]] std::optional<position> dense() const noexcept {
    const bool is_dense = parts_.size() == 1 && parts_.front().strided == nullptr;
    return is_dense ? std::optional(parts_.front().start) : std::nullopt;
  }

  /// Covers `range` of the sequence, which lies at `packed`, with calls of
  /// `visit(position start, std::byte* packed, std::ptrdiff_t bytes, const loop_nest* strided)`.
  /// The loops have the map's strides on its own side, and dense ones on the other.
  template <class Visit>
  void for_each_part(byte_range range, std::byte* packed, Visit&& visit) const {
    if (rows_ && rows_->joinable) {
      for_each_joined_row(*rows_, range, packed, visit);
      return;
    }
    for (std::ptrdiff_t index = index_holding(range.first); range.count > 0; ++index) {
      const part current = part_at(index);
      const std::ptrdiff_t end = end_of_part(index);
      const byte_range within{range.first - current.packed_offset,
                              std::min(range.count, end - range.first)};
      if (current.strided == nullptr || within.count == end - current.packed_offset) {
        visit(advanced(current.start, within.first), packed, within.count, current.strided);
        packed += within.count;
      } else {
        for_each_box(*current.strided, within, [&](const box& each) {
          const std::ptrdiff_t count = each.loops.bytes();
          visit(advanced(current.start, each.offset(which_)), packed, count,
                each.loops.rank == 0 ? nullptr : &each.loops);
          packed += count;
        });
      }
      range = {range.first + within.count, range.count - within.count};
    }
  }

  /// The same for a side in memory, with calls of `visit(const piece&)`.
  template <class Visit>
  void for_each_piece(byte_range range, std::byte* packed, Visit&& visit) const {
    for_each_part(range, packed, [&](position start, std::byte* dense, auto bytes, auto* strided) {
      visit(which_ == side::src ? piece{address_at(start), dense, bytes, strided}
                                : piece{dense, address_at(start), bytes, strided});
    });
  }

 private:
  struct part {
    position start;
    std::ptrdiff_t packed_offset;
    const loop_nest* strided;
  };

  struct equal_parts {
    row_starts starts;
    std::ptrdiff_t bytes_each;
    const loop_nest* strided;
    /// Whether each is contiguous, and those that touch may be copied as one.
    bool joinable;
  };

  template <class Visit>
  static void for_each_joined_row(const equal_parts& all, byte_range range, std::byte* packed,
                                  Visit& visit) {
    constexpr const loop_nest* contiguous = nullptr;
    const std::ptrdiff_t each = all.bytes_each;
    std::ptrdiff_t index = range.first / each;
    position start = advanced(all.starts[index], range.first % each);
    std::ptrdiff_t count = each - range.first % each;
    for (; count < range.count; count += each) {
      if (const position next = all.starts[++index]; next != advanced(start, count)) {
        visit(std::exchange(start, next), packed, count, contiguous);
        packed += count;
        range.count -= std::exchange(count, 0);
      }
    }
    visit(start, packed, range.count, contiguous);
  }

  void map_pieces(const piece_list& pieces, side lead, bool one_allocation);
  void map_rows(const piece_list& pieces, side lead, bool one_allocation);
  /// The loops between one side of a piece and its packed bytes.
  [[nodiscard]] box packing_loops(const footprint& touched, side lead) const;
  const loop_nest* keep(const loop_nest& loops);

  [[nodiscard]] std::ptrdiff_t index_holding(std::ptrdiff_t packed_offset) const {
    return rows_ ? packed_offset / rows_->bytes_each
                 : std::ranges::upper_bound(parts_, packed_offset, {}, &part::packed_offset) -
                       parts_.begin() - 1;
  }

  [[nodiscard]] part part_at(std::ptrdiff_t index) const {
    return rows_ ? part{rows_->starts[index], index * rows_->bytes_each, rows_->strided}
                 : parts_[static_cast<std::size_t>(index)];
  }

  [[nodiscard]] std::ptrdiff_t end_of_part(std::ptrdiff_t index) const {
    if (rows_) {
      return (index + 1) * rows_->bytes_each;
    }
    return index + 1 == std::ssize(parts_) ? bytes_ : part_at(index + 1).packed_offset;
  }

  side which_;
  std::ptrdiff_t bytes_ = 0;
  /// Only one of these two is in use.
  std::vector<part> parts_;
  std::optional<equal_parts> rows_;
  std::forward_list<loop_nest> nests_;
};

}  // namespace ferry::detail
