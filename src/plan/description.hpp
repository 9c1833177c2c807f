#pragma once

#include "plan/compressed_operands.hpp"
#include "plan/conversion.hpp"
#include "plan/owned_layout.hpp"
#include "plan/piece_list.hpp"

#include <ferry/detail/operand.hpp>
#include <ferry/file_view.hpp>

#include <array>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

// The first stage of a copy. It checks the user's operands and turns them into pieces, and knows
// nothing of where memory is.
namespace ferry::detail {

/// What the positions of one side refer to: a file, a CUDA array, compressed arrays, or by default
/// memory.
struct endpoint {
  std::shared_ptr<const file_access> file = nullptr;

  cudaArray_t array = nullptr;
  int array_device = -1;
  std::ptrdiff_t texel_bytes = 0;
  /// Depth, height and width.
  std::array<std::ptrdiff_t, 3> array_extents{1, 1, 1};

  bool compressed = false;

  [[nodiscard]] bool is_memory() const noexcept {
    return file == nullptr && array == nullptr && !compressed;
  }
};

/// Pieces with the same endpoints and the same conversion.
struct piece_group {
  per_side<endpoint> ends = {};
  conversion change = {};
  piece_list pieces = {};

  /// Whether they copy memory to memory as it is.
  [[nodiscard]] bool is_plain() const noexcept {
    return ends.src.is_memory() && ends.dst.is_memory() && !change.changes_bytes();
  }
};

/// An array whose type is known at run time, as Python's are.
struct typed_array {
  /// In a file or a compressed array, its `data` is null.
  owned_layout elements;
  dtype type;
  /// In the other byte order, which only a source may be.
  bool swapped = false;
  file_position stored = {};
  compressed_position compressed = {};

  [[nodiscard]] bool is_memory() const noexcept {
    return stored.file == nullptr && compressed.store == nullptr;
  }
};

/// Row-major memory.
[[nodiscard]] typed_array dense_array(const void* data, dtype type,
                                      std::span<const std::ptrdiff_t> extents);

/// The positions on an array's first axis that a copy takes, or none to take all of them.
using index_list = std::optional<std::span<const std::int64_t>>;

/// Everything that one call copies. It borrows nothing from the operands but their elements.
class copy_description {
 public:
  /// An array that some pieces take rows of, and that must lie within its allocation as a whole.
  struct whole_array {
    interval bounds;
    side which;
  };

  /// Adds one pair of operands. Overlaps between pieces are left to the planner.
  ///
  /// @throws invalid_argument for any other fault in them; the description is then unchanged.
  void add(const operand& src, const operand& dst);
  void add(const typed_array& src, const typed_array& dst, per_side<index_list> indices = {});
  void add_bytes(const void* src, void* dst, std::size_t bytes);

  /// The pieces that copy memory to memory as it is.
  [[nodiscard]] piece_list& plain() noexcept { return plain_.pieces; }

  /// Calls `visit(const piece_group&)` for each group that has pieces.
  template <class Visit>
  void for_each_group(Visit&& visit) const {
    if (plain_.pieces.size() != 0) {
      visit(plain_);
    }
    for (const piece_group& each : others_) {
      visit(each);
    }
  }

  [[nodiscard]] std::span<const whole_array> whole_arrays() const noexcept { return whole_arrays_; }
  [[nodiscard]] const std::vector<compressed_use>& compressed() const noexcept {
    return compressed_.all();
  }

 private:
  void add_pair(per_side<operand> given, const per_side<file_position>& files, conversion change);
  [[nodiscard]] piece_list& list_for(const per_side<endpoint>& ends, conversion change);

  piece_group plain_;
  std::vector<piece_group> others_;
  /// By each side's file and whether it is compressed, and the conversion.
  std::map<std::tuple<const void*, bool, const void*, bool, conversion>, std::size_t>
      index_of_group_;
  compressed_operands compressed_;
  std::vector<whole_array> whole_arrays_;
};

/// The one piece of two dense arrays in memory with the same extents, if that is what they are.
[[nodiscard]] std::optional<piece> dense_piece(const operand& src, const operand& dst);

[[noreturn]] void refuse_cuda_array();

}  // namespace ferry::detail
