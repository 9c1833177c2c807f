#pragma once

#include "plan/footprint.hpp"

#include <ferry/detail/operand.hpp>

namespace ferry::detail {

/// Whether strided arrays overlap is NP-hard, so the search may give up. That happens only with
/// strides that no slicing produces.
enum class overlap : unsigned char { no, yes, undecided };

/// Whether two footprints share a byte. Exact for interleaved layouts, such as two sets of columns.
[[nodiscard]] overlap find_overlap(footprint a, footprint b);

/// The same for two checked layouts, either of which may be empty.
[[nodiscard]] overlap find_overlap(const layout& a, const layout& b);

/// Whether the destination side of `loops` touches a byte twice.
[[nodiscard]] overlap find_self_overlap(const loop_nest& loops);

}  // namespace ferry::detail
