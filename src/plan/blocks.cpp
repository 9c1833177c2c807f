#include "plan/blocks.hpp"

#include "plan/clashes.hpp"
#include "plan/extents.hpp"
#include "plan/overlap.hpp"

#include <ferry/detail/buffer.hpp>
#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <vector>

namespace ferry::detail {
namespace {

std::optional<std::int64_t> repeated(std::span<const std::int64_t> positions,
                                     std::ptrdiff_t available) {
  constexpr std::ptrdiff_t most_bits_per_position = 256;
  if (available / most_bits_per_position <= std::ssize(positions)) {
    std::vector<bool> seen(static_cast<std::size_t>(available));
    for (const std::int64_t position : positions) {
      if (seen[static_cast<std::size_t>(position)]) {
        return position;
      }
      seen[static_cast<std::size_t>(position)] = true;
    }
    return std::nullopt;
  }
  std::vector<std::int64_t> sorted(positions.begin(), positions.end());
  std::ranges::sort(sorted);
  const auto twice = std::ranges::adjacent_find(sorted);
  return twice == sorted.end() ? std::nullopt : std::optional(*twice);
}

}  // namespace

blocks::blocks(const operand& given, side which)
    : given_(given), which_(which), memory_(given.elements) {
  if (given.read_rows != nullptr) {
    read_row_table();
  } else {
    checked_bytes(given.elements, name_of(which_));
  }
  if (given.is_indexed) {
    check_positions();
  }
  static_cast<void>(bytes_of(memory_.extents, static_cast<std::size_t>(memory_.element_bytes)));
}

layout blocks::axes_from(std::size_t first_axis) const {
  return {memory_.data, given_.elements.element_bytes,
          std::span(memory_.extents).subspan(first_axis),
          std::span(memory_.strides).subspan(first_axis)};
}

block_starts blocks::starts(std::ptrdiff_t offset) const {
  if (scattered()) {
    return {.row_table = given_.row_table, .read_rows = given_.read_rows, .offset = offset};
  }
  return {.base = memory_.data,
          .stride = memory_.strides.front(),
          .positions = given_.is_indexed ? given_.positions.data() : nullptr,
          .offset = offset};
}

layout blocks::whole() const { return given_.is_indexed ? given_.elements : axes_from(0); }

std::optional<piece> blocks::outline(copy_list& list) const {
  if (scattered()) {
    const piece all = rows_.where.hull.as_piece();
    return which_ == side::src || rows_.rows_apart ? std::optional(all) : std::nullopt;
  }
  const box all = ordered_by(shape_of(whole()), side::dst);
  if (which_ == side::dst && find_self_overlap(all.form) != overlap::no) {
    return std::nullopt;
  }
  std::byte* first = memory_.data + all.dst_offset;
  return piece{first, first, all.form.bytes(), list.keep(all.form)};
}

whereabouts blocks::where() const {
  if (given_.read_rows != nullptr) {
    return rows_.where;
  }
  const shape form = shape_of(whole());
  return {hull_of({memory_.data, memory_.data, form.bytes(), &form}, which_), true};
}

bool blocks::can_be_found_during(const series& copy) const {
  if (!scattered()) {
    return true;
  }
  if (given_.table_memory.empty()) {
    return false;
  }
  const interval table = interval::of(given_.table_memory);
  // A table often lies among its own rows, so its survey has checked those one by one.
  return which_ == side::dst ? !rows_.holds_table
                             : !table.meets(copy.writes.hull) || all_miss(copy, side::dst, table);
}

void blocks::read_row_table() {
  memory_.strides = {0, given_.elements.element_bytes};
  const std::ptrdiff_t count = memory_.extents[0];
  const bool empty = bytes_of(memory_.extents, static_cast<std::size_t>(memory_.strides[1])) == 0;
  if (given_.row_table == nullptr && !empty) {
    throw invalid_argument(fmt::format("ferry::copy: the {}'s table of {} rows is a null pointer",
                                       name_of(which_), count));
  }
  if (given_.row_table == nullptr || count == 0) {
    return;
  }
  rows_ = survey_rows(given_, which_);
  memory_.data = rows_.first;
  memory_.strides[0] = rows_.pitch.value_or(0);
  // Evenly spaced rows become one strided piece, which must lie in one CUDA allocation. Rows as
  // far apart as CUDA aligns allocations may be separate ones that are evenly spaced by chance.
  constexpr std::ptrdiff_t cuda_alignment = 256;
  listed_ = scattered() || std::abs(memory_.strides[0]) >= cuda_alignment;
}

void blocks::check_positions() {
  const std::ptrdiff_t available = memory_.extents.front();
  for (const std::int64_t& position : given_.positions) {
    if (position < 0 || position >= available) {
      throw invalid_argument(
          fmt::format("ferry::copy: {} index {} (entry {} of the list) is out of range for a "
                      "first axis of {}",
                      name_of(which_), position, &position - given_.positions.data(), available));
    }
  }
  if (which_ == side::dst) {
    if (const auto twice = repeated(given_.positions, available)) {
      throw invalid_argument(fmt::format(
          "ferry::copy: destination index {} is repeated, so its contents would be undefined; "
          "list each position once",
          *twice));
    }
  }
  memory_.extents.front() = std::ssize(given_.positions);
  listed_ = true;
}

}  // namespace ferry::detail
