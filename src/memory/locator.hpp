#pragma once

#include "backend/backend.hpp"
#include "plan/piece_range.hpp"
#include "plan/route.hpp"

#include <cstdint>
#include <optional>
#include <vector>

namespace ferry::detail {

/// Finds where one side of each piece of a copy lives, asking the driver as seldom as it can.
/// What it learns holds only during that copy.
class locator {
 public:
  /// With the copy's `stream`, it also knows the memory that a graph under capture allocates.
  locator(backend& gpu, side which, cudaStream_t stream = nullptr)
      : gpu_(gpu), which_(which), stream_(stream) {}

  /// Judges the whole range, and calls host memory pageable whenever it is unsure.
  ///
  /// @throws invalid_argument if device memory runs past its allocation.
  [[nodiscard]] place find(const piece& part) {
    if (!same_again(part)) {
      const reach touched = reach_of(part, which_);
      look_up(part.address(which_) + touched.low, part.address(which_) + touched.high);
    }
    return known_;
  }

  /// The place of all the pieces, if a few look-ups show that to be pageable throughout or one
  /// allocation.
  ///
  /// @throws invalid_argument as `find` does.
  [[nodiscard]] std::optional<place> find_whole(const series& all);

  /// Whether `find` would give what it last gave, as far as that is known without a look-up.
  [[nodiscard]] bool same_again(const piece& part) const noexcept {
    const reach touched = reach_of(part, which_);
    const std::byte* begin = part.address(which_) + touched.low;
    if (known_end_ == nullptr) {
      return !known_.partly_pinned && !pageable_frames_.empty() &&
             pageable_frames_[frame_of(begin) % cached_frames] == frame_of(begin);
    }
    return begin >= known_begin_ && part.address(which_) + touched.high <= known_end_;
  }

  /// The start of the allocation that `find` last found, if that was not pageable.
  [[nodiscard]] const std::byte* allocation() const noexcept { return known_begin_; }

 private:
  static constexpr std::size_t cached_frames = 2048;

  void look_up(const std::byte* begin, const std::byte* end);

  backend& gpu_;
  side which_;
  /// Null once it is known not to be captured.
  cudaStream_t stream_;
  place known_;
  /// Both null while `known_` is pageable.
  const std::byte* known_begin_ = nullptr;
  const std::byte* known_end_ = nullptr;
  int look_ups_ = 0;
  /// A direct-mapped cache of the frames found pageable, made once there are many pieces.
  std::vector<std::uintptr_t> pageable_frames_;
};

/// Call it before listed blocks are located: those past a GPU array would pass for pageable.
///
/// @throws invalid_argument if a copy by rows or positions has a side that overruns its allocation.
void require_whole_arrays(const operand& src, const operand& dst);

/// Where all of `memory` lives. It must be checked and not empty.
[[nodiscard]] place locate(const layout& memory, side which, cudaStream_t stream = nullptr);

}  // namespace ferry::detail
