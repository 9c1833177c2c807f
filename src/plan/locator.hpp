#pragma once

#include "plan/machine_facts.hpp"
#include "plan/piece_list.hpp"

#include <vector>

namespace ferry::detail {

/// Where one side of a piece lives.
struct memory_location {
  memory_kind kind = memory_kind::pageable;
  /// Of device and managed memory.
  int device = -1;
  /// Kernels may use its address. Never true of pageable memory.
  bool kernel_visible = false;
  /// Pageable memory with pinned parts, which the driver refuses to copy.
  bool partly_pinned = false;

  [[nodiscard]] bool on_gpu() const noexcept {
    return kind == memory_kind::device || kind == memory_kind::managed;
  }
  friend bool operator==(const memory_location&, const memory_location&) = default;
};

/// Neighbouring pieces of a list, up to index `end`, that have one side in the same location.
struct located_pieces {
  std::ptrdiff_t end;
  memory_location where;
  /// The start of the one pinned or GPU allocation that holds them all, or else 0.
  position allocation;
};

/// Finds where one side of a copy lives, and asks the machine as seldom as it can. What it learns
/// holds only while that copy is planned.
class locator {
 public:
  locator(const machine_facts& machine, side which) : machine_(machine), which_(which) {}

  /// Judges the whole range, and calls host memory pageable whenever it is unsure.
  ///
  /// @throws invalid_argument if device memory runs past its allocation.
  const memory_location& find(interval range) {
    if (!same_as_last(range)) {
      look_up(range);
    }
    return last_;
  }

  /// The same for every piece of a list, which must not be empty.
  [[nodiscard]] std::vector<located_pieces> find_all(const piece_list& pieces);

 private:
  static constexpr std::size_t cached_frames = 2048;

  /// Never 0, which marks an empty entry of the cache.
  static std::size_t frame_of(position where) noexcept { return where / device_frame_bytes + 1; }

  [[nodiscard]] bool same_as_last(interval range) const noexcept {
    if (!allocation_.empty()) {
      return range.begin >= allocation_.begin && range.end <= allocation_.end;
    }
    return !last_.partly_pinned && !pageable_frames_.empty() &&
           pageable_frames_[frame_of(range.begin) % cached_frames] == frame_of(range.begin);
  }
  void look_up(interval range);

  const machine_facts& machine_;
  side which_;
  memory_location last_;
  /// Empty while `last_` is pageable.
  interval allocation_;
  int look_ups_ = 0;
  /// A direct-mapped cache of the frames that were found pageable, made once there are many.
  std::vector<std::size_t> pageable_frames_;
};

}  // namespace ferry::detail
