#include "plan/describe.hpp"

#include "plan/clashes.hpp"
#include "plan/extents.hpp"
#include "plan/overlap.hpp"
#include "plan/region.hpp"

#include <ferry/detail/buffer.hpp>
#include <ferry/error.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <utility>
#include <vector>

namespace ferry::detail {
namespace {

bool is_plain(const operand& side) {
  return side.row_at == nullptr && !side.is_indexed && side.array == nullptr &&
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

/// An operand, checked, as evenly spaced or listed blocks along its first axis.
class blocks {
 public:
  blocks(const operand& given, side which)
      : given_(given),
        name_(which == side::src ? "source" : "destination"),
        memory_(given.elements) {
    if (given.row_at != nullptr) {
      read_row_table();
    } else {
      checked_bytes(given.elements, name_);
    }
    if (given.is_indexed) {
      check_positions(which);
    }
    static_cast<void>(bytes_of(memory_.extents, static_cast<std::size_t>(memory_.element_bytes)));
  }

  [[nodiscard]] const region& memory() const { return memory_; }
  [[nodiscard]] bool listed() const { return listed_; }

  bool unflatten(const blocks& other) { return !listed_ && memory_.unflatten(other.memory_); }

  /// The axes from `first_axis` on.
  [[nodiscard]] layout axes_from(std::size_t first_axis) const {
    return {memory_.data, given_.elements.element_bytes,
            std::span(memory_.extents).subspan(first_axis),
            std::span(memory_.strides).subspan(first_axis)};
  }

  [[nodiscard]] std::byte* block(std::ptrdiff_t index) const {
    if (given_.is_indexed) {
      return memory_.data +
             given_.positions[static_cast<std::size_t>(index)] * memory_.strides.front();
    }
    return listed_ ? erase_pointer(given_.row_at(given_.row_table, index).data)
                   : memory_.data + index * memory_.strides.front();
  }

  /// All the memory that the blocks are chosen from, unless they are separate rows.
  [[nodiscard]] std::optional<layout> whole() const {
    if (given_.is_indexed) {
      return given_.elements;
    }
    return listed_ ? std::nullopt : std::optional(axes_from(0));
  }

 private:
  void read_row_table() {
    memory_.strides = {0, given_.elements.element_bytes};
    const bool empty = bytes_of(memory_.extents, static_cast<std::size_t>(memory_.strides[1])) == 0;
    if (given_.row_table == nullptr) {
      if (empty) {
        return;
      }
      throw invalid_argument(fmt::format("ferry::copy: the {}'s table of {} rows is a null pointer",
                                         name_, memory_.extents[0]));
    }
    std::intptr_t previous = 0;
    for (std::ptrdiff_t index = 0; index < memory_.extents[0]; ++index) {
      const row_span row = given_.row_at(given_.row_table, index);
      if (row.size != memory_.extents[1]) {
        throw invalid_argument(fmt::format(
            "ferry::copy: row {} of the {} has {} elements and row 0 has {}; copy ragged rows "
            "with a ferry::batch",
            index, name_, row.size, memory_.extents[1]));
      }
      if (row.data == nullptr && !empty) {
        throw invalid_argument(
            fmt::format("ferry::copy: row {} of the {} is a null pointer", index, name_));
      }
      const auto address = reinterpret_cast<std::intptr_t>(row.data);
      if (index == 0) {
        memory_.data = erase_pointer(row.data);
      } else if (index == 1) {
        memory_.strides[0] = address - previous;
      } else if (address - previous != memory_.strides[0]) {
        listed_ = true;
      }
      previous = address;
    }
    // Evenly spaced rows become one strided piece, which must lie in one CUDA allocation. Rows as
    // far apart as CUDA aligns allocations may be separate ones that are evenly spaced by chance.
    constexpr std::ptrdiff_t cuda_alignment = 256;
    listed_ = listed_ || std::abs(memory_.strides[0]) >= cuda_alignment;
  }

  void check_positions(side which) {
    const std::ptrdiff_t available = memory_.extents.front();
    for (const std::int64_t& position : given_.positions) {
      if (position < 0 || position >= available) {
        throw invalid_argument(
            fmt::format("ferry::copy: {} index {} (entry {} of the list) is out of range for a "
                        "first axis of {}",
                        name_, position, &position - given_.positions.data(), available));
      }
    }
    if (which == side::dst) {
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

  static std::optional<std::int64_t> repeated(std::span<const std::int64_t> positions,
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

  const operand& given_;
  const char* name_;
  region memory_;
  bool listed_ = false;
};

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

  /// The layouts of one block of each side, or of all of it if neither is listed.
  [[nodiscard]] std::pair<layout, layout> layouts() const {
    const std::size_t first_axis = listed() ? 1 : 0;
    return {src.axes_from(first_axis), dst.axes_from(first_axis)};
  }

  blocks src;
  blocks dst;
};

piece outline(const layout& memory, copy_list& list) {
  const box all = ordered_by(shape_of(memory), side::dst);
  std::byte* first = memory.data + all.dst_offset;
  return {first, first, all.form.bytes(), list.keep(all.form)};
}

/// Blocks chosen from two separate arrays cannot clash, which spares checking them one by one.
void group_if_apart(const blocks& src, const blocks& dst, std::size_t first, copy_list& list) {
  const std::optional<layout> read = src.whole();
  const std::optional<layout> written = dst.whole();
  if (!read || !written) {
    return;
  }
  const piece reads = outline(*read, list);
  const piece writes = outline(*written, list);
  if ((writes.strided == nullptr || find_self_overlap(*writes.strided) == overlap::no) &&
      find_overlap({&reads, side::src}, {&writes, side::dst}) == overlap::no) {
    list.add_group({first, list.pieces().size() - first, reads, writes});
  }
}

void describe_as(const operand& given_src, const operand& given_dst, bool in_order,
                 copy_list& list) {
  const matched_blocks both(given_src, given_dst);
  if (both.empty()) {
    return;
  }
  const auto& [src, dst] = both;
  const auto [read, written] = both.layouts();
  const shape form = shape_of(read, written);
  const box each = in_order ? box{.form = merged(form)} : ordered_by(form, side::dst);
  require_distinct_destination(each.form);
  if (!both.listed()) {
    list.add(read.data, written.data, each);
    return;
  }
  const std::size_t first = list.pieces().size();
  try {
    const shape* strided = list.keep(each.form);
    const std::ptrdiff_t bytes = each.form.bytes();
    list.make_room(static_cast<std::size_t>(dst.memory().extents.front()));
    for (std::ptrdiff_t index = 0; index < dst.memory().extents.front(); ++index) {
      list.add(
          {src.block(index) + each.src_offset, dst.block(index) + each.dst_offset, bytes, strided});
    }
    group_if_apart(src, dst, first, list);
  } catch (...) {
    list.truncate(first);
    throw;
  }
}

}  // namespace

void describe(const operand& src, const operand& dst, copy_list& list) {
  describe_as(src, dst, false, list);
}

void describe_in_order(const operand& src, const operand& dst, copy_list& list) {
  describe_as(src, dst, true, list);
}

void for_each_block(const operand& given_src, const operand& given_dst,
                    const std::function<void(const layout&, const layout&)>& visit) {
  const matched_blocks both(given_src, given_dst);
  if (both.empty()) {
    return;
  }
  const auto& [src, dst] = both;
  auto [read, written] = both.layouts();
  require_distinct_destination(shape_of(written));
  if (!both.listed()) {
    visit(read, written);
    return;
  }
  for (std::ptrdiff_t index = 0; index < dst.memory().extents.front(); ++index) {
    read.data = src.block(index);
    written.data = dst.block(index);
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
