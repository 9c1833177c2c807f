#pragma once

#include "plan/footprint.hpp"
#include "plan/shared_vector.hpp"

#include <forward_list>
#include <memory>
#include <optional>
#include <vector>

namespace ferry::detail {

/// Where the rows of one side start, for a copy by a row table or an index list.
struct row_starts {
  /// Row `i` starts at `first + listed[i]`, or without a list at `first + i * stride`.
  position first = 0;
  std::ptrdiff_t stride = 0;
  std::shared_ptr<const position[]> listed = nullptr;
  /// The one array in memory that holds all the rows. Empty for a row table.
  interval array = {};
  /// Whether it is known that no two rows share a byte.
  bool disjoint = false;

  [[nodiscard]] position operator[](std::ptrdiff_t index) const noexcept {
    return listed != nullptr ? first + listed[index] : advanced(first, index * stride);
  }
};

/// Pieces that differ only in where they start. They take 8 bytes each at most, since writing out
/// every piece would take as long as copying short rows does.
struct equal_rows {
  per_side<row_starts> starts;
  std::ptrdiff_t count;
  std::ptrdiff_t run;
  const loop_nest* strided;
};

/// The pieces of a copy. The list owns all that they refer to, apart from the bytes themselves.
/// A copy of a list shares all of that, so a plan takes no time to own a large batch.
class piece_list {
 public:
  piece_list() = default;

  /// For pieces that convert their elements. Each of their runs is one element, whose size differs
  /// from side to side, so their loop nests have a `run` of 0.
  explicit piece_list(per_side<std::ptrdiff_t> element_bytes) : element_bytes_(element_bytes) {}

  /// Keeps `loops` for as long as the list. Returns null if it is one run, as `piece` has it.
  const loop_nest* keep(const loop_nest& loops);

  /// `strided` must be null, or come from `keep`.
  void add(per_side<position> start, std::ptrdiff_t run, const loop_nest* strided = nullptr) {
    if (rows_) {
      write_out_rows();
    }
    push({start, run, strided});
  }
  void add(const piece& contiguous) {
    add({position_of(contiguous.src), position_of(contiguous.dst)}, contiguous.bytes);
  }
  void add(per_side<position> base, const box& part);
  void add(const equal_rows& rows);

  /// Adds the pieces of `other` from `first` up to `end`. This list must be empty, or have all its
  /// pieces from there.
  void add_from(const piece_list& other, std::ptrdiff_t first, std::ptrdiff_t end);

  [[nodiscard]] std::ptrdiff_t size() const noexcept {
    return rows_ ? rows_->count : std::ssize(entries_);
  }
  [[nodiscard]] std::ptrdiff_t bytes(side which) const noexcept;

  /// The smallest interval that holds one side of every piece. It is updated as pieces are added,
  /// so a check can use it without visiting them. Empty for a set of equal rows.
  [[nodiscard]] interval known_bounds(side which) const noexcept { return entry_bounds_[which]; }

  /// Null unless the list is one set of equal rows.
  [[nodiscard]] const equal_rows* as_rows() const noexcept { return rows_ ? &*rows_ : nullptr; }

  [[nodiscard]] footprint at(std::ptrdiff_t index, side which) const noexcept {
    return footprint_of(entry_at(index), which);
  }

  /// Only for pieces that copy memory to memory as it is.
  [[nodiscard]] piece operator[](std::ptrdiff_t index) const noexcept {
    const entry part = entry_at(index);
    return {address_at(part.start.src), address_at(part.start.dst),
            part.strided == nullptr ? part.run : part.strided->bytes(), part.strided};
  }

  /// Calls `visit(interval)` with the bounds of one side of each piece, in order.
  template <class Visit>
  void for_each_bounds(side which, Visit&& visit) const {
    if (!rows_) {
      for (const entry& part : entries_.all()) {
        visit(bounds_of(part, which));
      }
      return;
    }
    const row_starts starts = rows_->starts[which];
    const interval first = at(0, which).bounds();
    const position first_start = starts[0];
    for (std::ptrdiff_t index = 0, count = rows_->count; index < count; ++index) {
      const position shift = starts[index] - first_start;
      visit(interval{first.begin + shift, first.end + shift});
    }
  }

 private:
  struct entry {
    per_side<position> start;
    std::ptrdiff_t run;
    const loop_nest* strided;
  };

  [[nodiscard]] entry entry_at(std::ptrdiff_t index) const noexcept {
    return rows_ ? entry{{rows_->starts.src[index], rows_->starts.dst[index]},
                         rows_->run,
                         rows_->strided}
                 : entries_[static_cast<std::size_t>(index)];
  }
  [[nodiscard]] footprint footprint_of(const entry& part, side which) const noexcept {
    return {part.start[which], part.run + element_bytes_[which], part.strided, which};
  }
  [[nodiscard]] interval bounds_of(const entry& part, side which) const noexcept {
    const footprint touched = footprint_of(part, which);
    // The compiler may not inline `bounds`, and most pieces are contiguous and do not need it.
    return part.strided == nullptr ? touched.first_run() : touched.bounds();
  }
  void push(entry part) {
    entries_.push_back(part);
    entry_bounds_.src.include(bounds_of(part, side::src));
    entry_bounds_.dst.include(bounds_of(part, side::dst));
  }
  void write_out_rows();
  void append(const equal_rows& rows);

  /// Only one of these two is in use.
  shared_vector<entry> entries_;
  std::optional<equal_rows> rows_;
  per_side<interval> entry_bounds_;
  per_side<std::ptrdiff_t> element_bytes_;
  std::shared_ptr<std::forward_list<loop_nest>> nests_;
};

}  // namespace ferry::detail
