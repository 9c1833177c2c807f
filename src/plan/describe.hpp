#pragma once

#include "plan/copy_list.hpp"
#include "plan/piece_range.hpp"

#include <ferry/detail/operand.hpp>

#include <functional>
#include <optional>

namespace ferry::detail {

/// Adds the pieces that copy `src` to `dst`. Clashes between pieces are left to `require_no_clash`.
///
/// @throws invalid_argument for any other fault in the operands; the list is then unchanged.
void describe(const operand& src, const operand& dst, copy_list& list);

/// The same, with the bytes in row-major order throughout, as a CUDA array needs them.
void describe_in_order(const operand& src, const operand& dst, copy_list& list);

/// As `describe`, but rows or positions that cannot clash come back as a series and are not added.
/// It borrows from the operands and the list.
[[nodiscard]] std::optional<series> describe_or_defer(const operand& src, const operand& dst,
                                                      copy_list& list);

/// Checks two operands as `describe` does, though their elements may differ in size, and visits
/// them as pairs of layouts with equal extents, none empty.
void for_each_block(const operand& src, const operand& dst,
                    const std::function<void(const layout&, const layout&)>& visit);

/// @throws invalid_argument for a null pointer with a size, or a size that overflows.
[[nodiscard]] piece describe_bytes(const void* src, void* dst, std::size_t bytes);

/// The one piece of two dense operands with the same extents, which spares small copies a list.
[[nodiscard]] std::optional<piece> describe_if_dense(const operand& src, const operand& dst);

}  // namespace ferry::detail
