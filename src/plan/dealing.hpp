#pragma once

#include "plan/interval.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace ferry::detail {

/// What one pass tells of some intervals, none of them empty.
struct interval_census {
  std::size_t count;
  interval hull;
  std::uintptr_t shortest;
  std::uintptr_t longest;
};

/// Whether the intervals that `for_each(visit)` gives in no order are apart, or nothing if they lie
/// too thinly to deal.
///
/// No two can begin in one cell of up to the shortest's size, so dealing them into cells sorts
/// them.
template <class ForEach>
[[nodiscard]] std::optional<bool> apart_when_dealt(interval_census all, ForEach&& for_each) {
  constexpr std::uintptr_t largest_cell = 32768;
  const int shift = std::countr_zero(std::bit_floor(std::min(all.shortest, largest_cell)));
  const std::size_t cells = ((all.hull.end - all.hull.begin) >> shift) + 1;
  const bool alike = all.shortest == all.longest;
  const std::size_t most_cells_each = alike ? 32 : 16;
  if (cells / most_cells_each > all.count) {
    return std::nullopt;
  }
  // One more than the offset of what begins in each. Intervals of one length need no more, and many
  // cells then fit in the cache.
  std::vector<std::uint16_t> marks(cells);
  std::vector<std::uintptr_t> lengths(alike ? 0 : cells);
  bool apart = true;
  for_each([&](interval each) {
    const std::uintptr_t offset = each.begin - all.hull.begin;
    const std::size_t cell = offset >> shift;
    const auto mark = static_cast<std::uint16_t>(offset - (cell << shift) + 1);
    apart &= cell < cells && std::exchange(marks[cell], mark) == 0;
    if (!alike && apart) {
      lengths[cell] = each.end - each.begin;
    }
  });
  std::uintptr_t reached = 0;
  for (std::size_t cell = 0; cell < cells; ++cell) {
    if (marks[cell] != 0) {
      const std::uintptr_t offset = (cell << shift) + marks[cell] - 1;
      apart &= offset >= std::exchange(reached, offset + (alike ? all.shortest : lengths[cell]));
    }
  }
  return apart;
}

}  // namespace ferry::detail
