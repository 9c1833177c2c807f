#pragma once

#include "plan/copy_list.hpp"
#include "plan/piece_range.hpp"
#include "plan/region.hpp"
#include "plan/row_survey.hpp"

#include <ferry/detail/operand.hpp>

#include <optional>

namespace ferry::detail {

/// An operand, checked, as evenly spaced or listed blocks along its first axis.
class blocks {
 public:
  /// @throws invalid_argument for any fault that the operand has on its own.
  blocks(const operand& given, side which);

  [[nodiscard]] const region& memory() const noexcept { return memory_; }

  /// Whether each block must be a piece of its own.
  [[nodiscard]] bool listed() const noexcept { return listed_; }

  bool unflatten(const blocks& other) { return !listed_ && memory_.unflatten(other.memory_); }

  /// The axes from `first_axis` on.
  [[nodiscard]] layout axes_from(std::size_t first_axis) const;

  [[nodiscard]] block_starts starts(std::ptrdiff_t offset = 0) const;

  /// A piece whose two sides each cover all the blocks. A destination has none unless its blocks
  /// are plainly apart. The list keeps its shape.
  [[nodiscard]] std::optional<piece> outline(copy_list& list) const;

  [[nodiscard]] whereabouts where() const;

  /// Whether workers may look the blocks up while `copy` runs.
  [[nodiscard]] bool can_be_found_during(const series& copy) const;

 private:
  [[nodiscard]] bool scattered() const noexcept {
    return given_.read_rows != nullptr && !rows_.pitch;
  }
  [[nodiscard]] layout whole() const;
  void read_row_table();
  void check_positions();

  const operand& given_;
  side which_;
  region memory_;
  bool listed_ = false;
  /// Of a row table that has rows.
  row_survey rows_;
};

}  // namespace ferry::detail
