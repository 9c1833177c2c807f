#pragma once

#include "plan/shape.hpp"

#include <ferry/detail/operand.hpp>

namespace ferry::detail {

/// The question is NP-hard, so the search gives up on strides that no slicing produces.
enum class overlap : unsigned char { no, yes, undecided };

/// The bytes that one side of a piece touches.
struct footprint {
  const piece* part;
  side which;
};

/// Whether two footprints share a byte. Exact for interleaved layouts, such as two sets of columns.
[[nodiscard]] overlap find_overlap(footprint a, footprint b);

/// The same for two checked layouts, either of which may be empty.
[[nodiscard]] overlap find_overlap(const layout& a, const layout& b);

/// Whether the destination side of `form` touches a byte twice.
[[nodiscard]] overlap find_self_overlap(const shape& form);

}  // namespace ferry::detail
