#include "plan/row_survey.hpp"

#include "plan/dealing.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>
#include <vector>

namespace ferry::detail {
namespace {

// These bound a survey's memory. Past them, later steps visit every row.
constexpr std::size_t most_stretches = 4096;
constexpr std::size_t most_samples = 65536;
constexpr std::size_t most_frames_seen = 2048;

/// What an allocator may put between two blocks.
constexpr std::uintptr_t allocator_gap = 64;

[[noreturn]] void refuse(std::ptrdiff_t index, row_span row, std::ptrdiff_t length,
                         const char* name) {
  if (row.size != length) {
    throw invalid_argument(fmt::format(
        "ferry::copy: row {} of the {} has {} elements and row 0 has {}; copy ragged rows "
        "with a ferry::batch",
        index, name, row.size, length));
  }
  throw invalid_argument(
      fmt::format("ferry::copy: row {} of the {} is a null pointer", index, name));
}

/// Keeps a row from each frame in which any starts, and some frames' more than once.
class frame_sampler {
 public:
  explicit frame_sampler(std::ptrdiff_t rows)
      : seen_(std::bit_ceil(std::min(static_cast<std::size_t>(rows), most_frames_seen))) {}

  void add(std::byte* row) {
    const std::uintptr_t frame = frame_of(row);
    if (std::uintptr_t& seen = seen_[frame & (seen_.size() - 1)]; seen != frame) [[unlikely]] {
      seen = frame;
      if (samples_.size() <= most_samples) {
        samples_.push_back(row);
      }
    }
  }

  std::vector<std::byte*> finish() {
    return samples_.size() > most_samples ? std::vector<std::byte*>() : std::move(samples_);
  }

 private:
  std::vector<std::uintptr_t> seen_;
  std::vector<std::byte*> samples_;
};

/// Sums up how rows lie to each other, given in the table's order. Those that were allocated one
/// after the other mostly lie side by side, in a few stretches.
class spacing {
 public:
  spacing(std::uintptr_t first, std::uintptr_t row_bytes, std::vector<interval>& stretches)
      : row_bytes_(row_bytes),
        previous_(first),
        stretch_{first, first + row_bytes},
        stretches_(stretches) {}

  void add(std::uintptr_t address) {
    const auto step = static_cast<std::ptrdiff_t>(address - std::exchange(previous_, address));
    least_step_ = std::min(least_step_, step);
    most_step_ = std::max(most_step_, step);
    // A gap below zero wraps around, and is too wide.
    if (address - stretch_.end <= widest_gap_) [[likely]] {
      stretch_.end = address + row_bytes_;
    } else if (stretch_.begin - (address + row_bytes_) <= widest_gap_) {
      stretch_.begin = address;
    } else {
      close(std::exchange(stretch_, {address, address + row_bytes_}));
    }
  }

  void finish(row_survey& found) {
    close(stretch_);
    found.where.hull = hull_;
    // With one row there is no step, and the least is above the most.
    if (least_step_ <= most_step_) {
      found.pitch = least_step_ == most_step_ ? std::optional(least_step_) : std::nullopt;
    }
    const auto length = static_cast<std::ptrdiff_t>(row_bytes_);
    found.rows_apart = least_step_ >= length || most_step_ <= -length;
    if (!found.rows_apart && stretches_.size() <= most_stretches) {
      found.rows_apart = apart_when_sorted(stretches_);
    }
  }

 private:
  void close(interval stretch) {
    hull_.include(stretch);
    if (stretches_.size() <= most_stretches) {
      stretches_.push_back(stretch);
    }
  }

  std::uintptr_t row_bytes_;
  /// Another row rarely fits in such a gap, so stretches rarely meet unless rows do.
  std::uintptr_t widest_gap_ = std::max(row_bytes_, allocator_gap) - 1;
  std::uintptr_t previous_;
  interval stretch_;
  interval hull_;
  std::ptrdiff_t least_step_ = std::numeric_limits<std::ptrdiff_t>::max();
  std::ptrdiff_t most_step_ = std::numeric_limits<std::ptrdiff_t>::min();
  /// Held outside, so that the rest can live in registers.
  std::vector<interval>& stretches_;
};

/// Calls `visit(row, index)` for the rows from `first` on.
template <class Visit>
void for_each_row(const operand& table, std::ptrdiff_t first, Visit&& visit) {
  const std::ptrdiff_t count = table.elements.extents[0];
  // Many at a time, so that a table's cache misses overlap.
  std::array<row_span, 128> rows{};
  for (std::ptrdiff_t index = first; index < count;) {
    const std::ptrdiff_t wanted = std::min(std::ssize(rows), count - index);
    table.read_rows(table.row_table, index, wanted, rows.data());
    for (const row_span row : std::span(rows.data(), static_cast<std::size_t>(wanted))) {
      visit(row, index++);
    }
  }
}

/// Whether rows in no order, all within `hull`, are apart. False proves nothing.
bool shuffled_rows_apart(const operand& table, std::uintptr_t row_bytes, interval hull) {
  const auto count = static_cast<std::size_t>(table.elements.extents[0]);
  const auto for_each = [&](auto&& visit) {
    for_each_row(table, 0, [&](row_span row, std::ptrdiff_t /*index*/) {
      const auto address = reinterpret_cast<std::uintptr_t>(row.data);
      visit(interval{address, address + row_bytes});
    });
  };
  return apart_when_dealt({count, hull, row_bytes, row_bytes}, for_each).value_or(false);
}

}  // namespace

row_survey survey_rows(const operand& table, side which) {
  const std::ptrdiff_t count = table.elements.extents[0];
  const std::ptrdiff_t length = table.elements.extents[1];
  const auto row_bytes = static_cast<std::uintptr_t>(length * table.elements.element_bytes);
  const interval own_memory = interval::of(table.table_memory);
  bool holds_table = false;
  frame_sampler frames(count);
  const auto take = [&](row_span row, std::ptrdiff_t index) {
    if (row.size != length || (row.data == nullptr && length != 0)) [[unlikely]] {
      refuse(index, row, length, name_of(which));
    }
    frames.add(erase_pointer(row.data));
    const auto address = reinterpret_cast<std::uintptr_t>(row.data);
    holds_table |= own_memory.meets({address, address + row_bytes});
    return address;
  };
  row_span first{};
  table.read_rows(table.row_table, 0, 1, &first);
  row_survey found{.first = erase_pointer(first.data)};
  std::vector<interval> stretches;
  spacing all(take(first, 0), row_bytes, stretches);
  for_each_row(table, 1, [&](row_span row, std::ptrdiff_t index) { all.add(take(row, index)); });
  all.finish(found);
  if (which == side::dst && !found.rows_apart && row_bytes != 0) {
    found.rows_apart = shuffled_rows_apart(table, row_bytes, found.where.hull);
  }
  found.holds_table = holds_table;
  found.where.samples = frames.finish();
  return found;
}

}  // namespace ferry::detail
