#include "memory/locator.hpp"

#include "memory/registrations.hpp"
#include "plan/extents.hpp"
#include "system/pages.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>

namespace ferry::detail {

void locator::look_up(const std::byte* begin, const std::byte* end) {
  constexpr int few_pieces = 16;
  if (++look_ups_ == few_pieces) {
    pageable_frames_.resize(cached_frames);
  }
  known_ = {};
  known_begin_ = known_end_ = nullptr;
  pointer_info found = gpu_.locate(begin);
  if (found.kind == memory_kind::pageable && stream_ != nullptr) {
    // The driver does not know what a graph allocates until the graph runs. Unlike host memory,
    // though, the CPU cannot read it.
    if (!gpu_.is_capturing(stream_)) {
      stream_ = nullptr;
    } else if (is_unreadable(begin)) {
      found = {memory_kind::device, gpu_.device_of(stream_), begin,
               static_cast<std::size_t>(end - begin)};
    }
  }
  if (found.kind == memory_kind::pageable) {
    // Pinned memory that shares the frame may now be missed, and is then merely staged.
    if (!pageable_frames_.empty()) {
      pageable_frames_[frame_of(begin) % cached_frames] = frame_of(begin);
    }
    return;
  }
  const bool pinned = found.kind == memory_kind::pinned;
  const bool within = begin >= found.begin && end <= found.begin + found.bytes;
  if (pinned && (!within || (which_ == side::dst && is_registered_read_only(begin)))) {
    known_.partly_pinned = true;
    return;
  }
  if (!within) {
    throw invalid_argument(fmt::format(
        "ferry: the {} spans {} bytes from {}, but its GPU allocation ends after {} of them; check "
        "its size and strides",
        name_of(which_), end - begin, fmt::ptr(begin), found.begin + found.bytes - begin));
  }
  known_ = {.kind = found.kind,
            .device = pinned ? -1 : found.device,
            .kernel_visible = !pinned || found.device_address == begin};
  known_begin_ = found.begin;
  known_end_ = found.begin + found.bytes;
}

std::optional<place> locator::find_whole(const series& all) {
  const whereabouts& known = which_ == side::src ? all.reads : all.writes;
  const piece hull = known.hull.as_piece();
  if (known.one_array) {
    const place whole = find(hull);
    // The chosen blocks may lie in a pinned part of it.
    return !whole.partly_pinned && find(all[0]) == whole ? std::optional(whole) : std::nullopt;
  }
  const place first = find(all[0]);
  const auto starts_pageable = [this](std::byte* row) { return find({row, row, 1}) == place(); };
  const bool alike = first.kind != memory_kind::pageable
                         ? same_again(hull)
                         : first == place() && !known.samples.empty() &&
                               std::ranges::all_of(known.samples, starts_pageable);
  return alike ? std::optional(first) : std::nullopt;
}

void require_whole_arrays(const operand& src, const operand& dst) {
  const auto is_listed = [](const operand& given) {
    return given.is_indexed || given.read_rows != nullptr;
  };
  if (!is_listed(src) && !is_listed(dst)) {
    return;
  }
  for (const side which : {side::src, side::dst}) {
    const operand& given = which == side::src ? src : dst;
    if (given.read_rows == nullptr && checked_bytes(given.elements, name_of(which)) != 0) {
      static_cast<void>(locate(given.elements, which));
    }
  }
}

place locate(const layout& memory, side which, cudaStream_t stream) {
  const shape form = shape_of(memory);
  return locator(active_backend(), which, stream)
      .find({memory.data, memory.data, form.bytes(), &form});
}

}  // namespace ferry::detail
