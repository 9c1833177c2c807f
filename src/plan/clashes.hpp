#pragma once

#include "plan/copy_list.hpp"
#include "plan/piece_range.hpp"

namespace ferry::detail {

/// Pieces run in no order, so one could overwrite bytes that another has yet to read or write.
///
/// @throws invalid_argument if a destination shares a byte with a source or another destination.
void require_no_clash(const copy_list& list);
void require_no_clash(const piece& part);

/// The same for the sources of some lists of pieces and the destinations of others.
void require_no_clash(std::span<const std::span<const piece>> reads,
                      std::span<const std::span<const piece>> writes);

/// Whether one side of every piece keeps out of `other`.
[[nodiscard]] bool all_miss(piece_range pieces, side which, interval other);

/// Clears the commonest lists quickly: one side keeps out of all that the other spans, and the
/// destinations' hulls do not meet. False proves nothing.
[[nodiscard]] bool plainly_apart(piece_range pieces);

/// @throws invalid_argument if the destination of `form` touches a byte twice.
void require_distinct_destination(const shape& form);

}  // namespace ferry::detail
