#include "plan/locator.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

namespace ferry::detail {

void locator::look_up(interval range) {
  constexpr int few_pieces = 16;
  if (++look_ups_ == few_pieces) {
    pageable_frames_.resize(cached_frames);
  }
  last_ = {};
  allocation_ = {};
  const pointer_info found = machine_.locate(range);
  if (found.kind == memory_kind::pageable) {
    // Pinned memory that shares the frame may now be missed, and is then merely staged.
    if (!pageable_frames_.empty()) {
      pageable_frames_[frame_of(range.begin) % cached_frames] = frame_of(range.begin);
    }
    return;
  }
  const interval allocation{position_of(found.begin), position_of(found.begin) + found.bytes};
  const bool pinned = found.kind == memory_kind::pinned;
  const bool within = range.begin >= allocation.begin && range.end <= allocation.end;
  if (pinned && (!within || (which_ == side::dst && found.read_only))) {
    last_.partly_pinned = true;
    return;
  }
  if (!within) {
    throw invalid_argument(fmt::format(
        "ferry: the {} spans {} bytes from {:#x}, but its GPU allocation ends after {} of them; "
        "check its size and strides",
        name_of(which_), range.size(), range.begin, allocation.end - range.begin));
  }
  last_ = {.kind = found.kind,
           .device = pinned ? -1 : found.device,
           .kernel_visible = !pinned || position_of(found.device_address) == range.begin};
  allocation_ = allocation;
}

std::vector<located_pieces> locator::find_all(const piece_list& pieces) {
  const auto allocation = [this] { return allocation_.empty() ? 0 : allocation_.begin; };
  const equal_rows* rows = pieces.as_rows();
  if (rows != nullptr && !rows->starts[which_].array.empty()) {
    const memory_location whole = find(rows->starts[which_].array);
    // The chosen rows may lie in a pinned part of an ordinary array.
    if (!whole.partly_pinned && find(pieces.at(0, which_).bounds()) == whole) {
      return {{pieces.size(), whole, allocation()}};
    }
  }
  find(pieces.at(0, which_).bounds());
  // Often the first piece's allocation holds all the others too.
  if (rows == nullptr && !allocation_.empty() && same_as_last(pieces.known_bounds(which_))) {
    return {{pieces.size(), last_, allocation()}};
  }
  std::vector<located_pieces> found{{0, last_, allocation()}};
  std::ptrdiff_t index = 0;
  pieces.for_each_bounds(which_, [&](interval bounds) {
    if (index != 0 && !same_as_last(bounds)) [[unlikely]] {
      find(bounds);
      if (found.back().where == last_) {
        found.back().allocation = found.back().allocation == allocation() ? allocation() : 0;
      } else {
        found.push_back({index, last_, allocation()});
      }
    }
    ++index;
  });
  // Each entry has noted its first piece so far, which is where the one before it ends.
  for (std::size_t entry = 0; entry < found.size(); ++entry) {
    found[entry].end = entry + 1 == found.size() ? index : found[entry + 1].end;
  }
  return found;
}

}  // namespace ferry::detail
