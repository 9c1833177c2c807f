#include "memory/locator.hpp"

#include "memory/registrations.hpp"
#include "plan/extents.hpp"
#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

namespace ferry::detail {

void locator::look_up(const std::byte* begin, const std::byte* end) {
  constexpr int few_pieces = 16;
  if (++look_ups_ == few_pieces) {
    pageable_frames_.resize(cached_frames);
  }
  known_ = {};
  known_begin_ = known_end_ = nullptr;
  const pointer_info found = gpu_.locate(begin);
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
        which_ == side::src ? "source" : "destination", end - begin, fmt::ptr(begin),
        found.begin + found.bytes - begin));
  }
  known_ = {.kind = found.kind,
            .device = pinned ? -1 : found.device,
            .kernel_visible = !pinned || found.device_address == begin};
  known_begin_ = found.begin;
  known_end_ = found.begin + found.bytes;
}

std::optional<place> locator::find_whole(std::span<const interval> cover,
                                         std::ptrdiff_t most_frames) {
  // One byte at a time, since whole intervals may span allocations without any fault.
  const auto find_at = [this](std::byte* address) { return find({address, address, 1}); };
  const place first = find_at(cover.front().data());
  for (const interval each : cover) {
    const auto bytes = static_cast<std::ptrdiff_t>(each.end - each.begin);
    if (first.kind != memory_kind::pageable) {
      if (!same_again({each.data(), each.data(), bytes})) {
        return std::nullopt;
      }
      continue;
    }
    for (interval rest = each; rest.begin < rest.end;
         rest.begin = round_up(rest.begin + 1, device_frame_bytes)) {
      if (--most_frames < 0 || find_at(rest.data()) != first) {
        return std::nullopt;
      }
    }
  }
  return first;
}

place locate(const layout& memory, side which) {
  const shape form = shape_of(memory);
  return locator(active_backend(), which).find({memory.data, memory.data, form.bytes(), &form});
}

}  // namespace ferry::detail
