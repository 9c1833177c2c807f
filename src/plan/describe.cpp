#include "plan/describe.hpp"

#include "plan/blocks.hpp"
#include "plan/clashes.hpp"
#include "plan/extents.hpp"
#include "plan/overlap.hpp"
#include "plan/region.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

namespace ferry::detail {
namespace {

bool is_plain(const operand& side) {
  return side.read_rows == nullptr && !side.is_indexed && side.array == nullptr &&
         side.stored == nullptr;
}

bool is_dense(const layout& memory) {
  std::ptrdiff_t expected = memory.element_bytes;
  for (std::size_t axis = memory.extents.size(); axis-- > 0;) {
    if (memory.extents[axis] != 1 && memory.strides[axis] != expected) {
      return false;
    }
    expected = wrapping_product(expected, memory.extents[axis]);
  }
  return true;
}

/// Both operands, checked against each other.
struct matched_blocks {
  matched_blocks(const operand& given_src, const operand& given_dst)
      : src(given_src, side::src), dst(given_dst, side::dst) {
    if (src.memory().extents != dst.memory().extents && !src.unflatten(dst) &&
        !dst.unflatten(src)) {
      refuse_shapes(src.memory(), dst.memory());
    }
  }

  [[nodiscard]] bool empty() const { return dst.memory().bytes() == 0; }
  [[nodiscard]] bool listed() const { return src.listed() || dst.listed(); }
  [[nodiscard]] std::ptrdiff_t count() const { return dst.memory().extents.front(); }

  /// The layouts of one block of each side, or of all of it if neither is listed.
  [[nodiscard]] std::pair<layout, layout> layouts() const {
    const std::size_t first_axis = listed() ? 1 : 0;
    return {src.axes_from(first_axis), dst.axes_from(first_axis)};
  }

  blocks src;
  blocks dst;
};

/// Pieces that cover all the reads and all the writes, if the blocks plainly cannot clash. That
/// spares checking them one by one.
std::optional<std::pair<piece, piece>> outlines_if_apart(const matched_blocks& both,
                                                         copy_list& list) {
  const std::optional<piece> reads = both.src.outline(list);
  const std::optional<piece> writes = both.dst.outline(list);
  if (!reads || !writes ||
      find_overlap({&*reads, side::src}, {&*writes, side::dst}) != overlap::no) {
    return std::nullopt;
  }
  return std::pair(*reads, *writes);
}

enum class listing : unsigned char { any_order, row_major, only_if_needed };

std::optional<series> describe_as(const operand& src, const operand& dst, listing wanted,
                                  copy_list& list) {
  const matched_blocks both(src, dst);
  if (both.empty()) {
    return std::nullopt;
  }
  const auto [read, written] = both.layouts();
  const shape form = shape_of(read, written);
  const box each =
      wanted == listing::row_major ? box{.form = merged(form)} : ordered_by(form, side::dst);
  require_distinct_destination(each.form);
  if (!both.listed()) {
    list.add(read.data, written.data, each);
    return std::nullopt;
  }
  series all{both.src.starts(each.src_offset), both.dst.starts(each.dst_offset), both.count(),
             each.form.bytes(), list.keep(each.form)};
  const auto outlines = outlines_if_apart(both, list);
  if (wanted == listing::only_if_needed && (outlines || plainly_apart(all))) {
    all.reads = both.src.where();
    all.writes = both.dst.where();
    if (both.src.can_be_found_during(all) && both.dst.can_be_found_during(all)) {
      return all;
    }
  }
  const std::size_t first = list.pieces().size();
  const auto count = static_cast<std::size_t>(all.count);
  try {
    list.make_room(count);
    for (const piece part : piece_range(all)) {
      list.add(part);
    }
    if (outlines) {
      list.add_group({first, count, outlines->first, outlines->second});
    }
  } catch (...) {
    list.truncate(first);
    throw;
  }
  return std::nullopt;
}

}  // namespace

void describe(const operand& src, const operand& dst, copy_list& list) {
  describe_as(src, dst, listing::any_order, list);
}

void describe_in_order(const operand& src, const operand& dst, copy_list& list) {
  describe_as(src, dst, listing::row_major, list);
}

std::optional<series> describe_or_defer(const operand& src, const operand& dst, copy_list& list) {
  return describe_as(src, dst, listing::only_if_needed, list);
}

void for_each_block(const operand& given_src, const operand& given_dst,
                    const std::function<void(const layout&, const layout&)>& visit) {
  const matched_blocks both(given_src, given_dst);
  if (both.empty()) {
    return;
  }
  auto [read, written] = both.layouts();
  require_distinct_destination(shape_of(written));
  if (!both.listed()) {
    visit(read, written);
    return;
  }
  const block_starts reads = both.src.starts();
  const block_starts writes = both.dst.starts();
  for (std::ptrdiff_t index = 0; index < both.count(); ++index) {
    read.data = reads[index];
    written.data = writes[index];
    visit(read, written);
  }
}

piece describe_bytes(const void* src, void* dst, std::size_t bytes) {
  // A batch calls this for every piece, and nothing in a real address space can overflow.
  const auto all_bits =
      reinterpret_cast<std::uintptr_t>(src) | reinterpret_cast<std::uintptr_t>(dst) | bytes;
  if (src != nullptr && dst != nullptr && all_bits >> 57U == 0) {
    return {erase_pointer(src), erase_pointer(dst), static_cast<std::ptrdiff_t>(bytes)};
  }
  if (bytes > static_cast<std::size_t>(std::numeric_limits<std::ptrdiff_t>::max())) {
    throw invalid_argument(fmt::format(
        "ferry::copy: a size of {} bytes overflows; was a negative number converted?", bytes));
  }
  const auto extent = static_cast<std::ptrdiff_t>(bytes);
  const std::ptrdiff_t stride = 1;
  checked_bytes({erase_pointer(src), 1, {&extent, 1}, {&stride, 1}}, "source");
  checked_bytes({erase_pointer(dst), 1, {&extent, 1}, {&stride, 1}}, "destination");
  return {erase_pointer(src), erase_pointer(dst), extent};
}

std::optional<piece> describe_if_dense(const operand& src, const operand& dst) {
  if (!is_plain(src) || !is_plain(dst) ||
      !std::ranges::equal(src.elements.extents, dst.elements.extents) || !is_dense(src.elements) ||
      !is_dense(dst.elements)) {
    return std::nullopt;
  }
  checked_bytes(src.elements, "source");
  return piece{src.elements.data, dst.elements.data, checked_bytes(dst.elements, "destination")};
}

}  // namespace ferry::detail
