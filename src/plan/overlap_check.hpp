#pragma once

#include "plan/piece_list.hpp"

#include <span>

namespace ferry::detail {

/// One side of all the pieces in a list. It must be in memory.
struct list_side {
  const piece_list* pieces;
  side which;
};

/// Pieces run in no order, so one could overwrite bytes that another has yet to read or write.
///
/// @throws invalid_argument if a destination shares a byte with a source or another destination.
void require_no_overlap(std::span<const list_side> all);

/// The quick part of that check, which compares bounds alone. False proves nothing.
[[nodiscard]] bool bounds_are_disjoint(std::span<const list_side> all);

/// @throws invalid_argument if the destination side of `loops` touches a byte twice.
void require_distinct_destination(const loop_nest& loops);

}  // namespace ferry::detail
