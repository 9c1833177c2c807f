#pragma once

#include "plan/piece_range.hpp"

#include <ferry/detail/operand.hpp>

#include <optional>

namespace ferry::detail {

/// All that planning needs to know of a row table, so that it need not visit each row again.
struct row_survey {
  std::byte* first = nullptr;
  /// The distance from each row to the next, if that is always the same.
  std::optional<std::ptrdiff_t> pitch = 0;
  whereabouts where = {};
  /// False proves nothing.
  bool rows_apart = false;
  /// Whether a row shares a byte with the table's own memory.
  bool holds_table = false;
};

/// The table must have a row, and a size that does not overflow.
///
/// @throws invalid_argument for a ragged row, or a null one that is not empty.
[[nodiscard]] row_survey survey_rows(const operand& table, side which);

}  // namespace ferry::detail
