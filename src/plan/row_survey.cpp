#include "plan/row_survey.hpp"

#include <ferry/error.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

namespace ferry::detail {
namespace {

constexpr std::size_t most_stretches = 4096;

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

/// Sums up the addresses of rows, given in the table's order.
class surveyor {
 public:
  surveyor(std::uintptr_t first, std::uintptr_t row_bytes, row_survey& found)
      : row_bytes_(row_bytes),
        previous_(first),
        stretch_{first, first + row_bytes},
        found_(found) {}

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

  void finish() {
    close(stretch_);
    if (least_step_ >= most_step_) {
      found_.pitch = least_step_ == most_step_ ? least_step_ : 0;
    }
    if (found_.stretches.size() > most_stretches) {
      found_.stretches = {};
    }
    std::ranges::sort(found_.stretches, {}, &interval::begin);
    const auto length = static_cast<std::ptrdiff_t>(row_bytes_);
    found_.rows_apart = least_step_ >= length || most_step_ <= -length ||
                        (!found_.stretches.empty() && all_apart(found_.stretches));
  }

 private:
  void close(interval stretch) {
    found_.hull.include(stretch);
    if (found_.stretches.size() <= most_stretches) {
      found_.stretches.push_back(stretch);
    }
  }

  std::uintptr_t row_bytes_;
  /// Another row rarely fits in such a gap, so stretches rarely meet unless rows do.
  std::uintptr_t widest_gap_ = std::max(row_bytes_, allocator_gap) - 1;
  std::uintptr_t previous_;
  interval stretch_;
  std::ptrdiff_t least_step_ = std::numeric_limits<std::ptrdiff_t>::max();
  std::ptrdiff_t most_step_ = std::numeric_limits<std::ptrdiff_t>::min();
  row_survey& found_;
};

}  // namespace

row_survey survey_rows(const operand& table, const char* name) {
  const std::ptrdiff_t count = table.elements.extents[0];
  const std::ptrdiff_t length = table.elements.extents[1];
  const auto address_of = [&](row_span row, std::ptrdiff_t index) {
    if (row.size != length || (row.data == nullptr && length != 0)) [[unlikely]] {
      refuse(index, row, length, name);
    }
    return reinterpret_cast<std::uintptr_t>(row.data);
  };
  // Many at a time, so that a table's cache misses overlap.
  std::array<row_span, 128> rows{};
  table.read_rows(table.row_table, 0, 1, rows.data());
  row_survey found{.first = erase_pointer(rows[0].data)};
  surveyor all(address_of(rows[0], 0),
               static_cast<std::uintptr_t>(length * table.elements.element_bytes), found);
  for (std::ptrdiff_t index = 1; index < count;) {
    const std::ptrdiff_t wanted = std::min(std::ssize(rows), count - index);
    table.read_rows(table.row_table, index, wanted, rows.data());
    for (const row_span row : std::span(rows.data(), static_cast<std::size_t>(wanted))) {
      all.add(address_of(row, index++));
    }
  }
  all.finish();
  return found;
}

}  // namespace ferry::detail
