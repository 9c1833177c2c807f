#include "bench/arena.hpp"

#include "backend/context.hpp"
#include "bench/data.hpp"
#include "bench/peers.hpp"
#include "machine/machine.hpp"
#include "system/pages.hpp"
#include "system/topology.hpp"

#include <ferry/copy.hpp>
#include <ferry/error.hpp>

#include <algorithm>

namespace ferry::tools {

using detail::mib;

namespace {

std::size_t beyond_caches(std::size_t longest_stretch) {
  return std::max(longest_stretch,
                  std::min(on_host_backend() ? 128 * mib : 1024 * mib, largest_buffer()));
}

}  // namespace

arena::arena(std::size_t longest_stretch, std::optional<int> node)
    : kind_(memory_kind::pageable), cpu_reads_(true), bytes_(beyond_caches(longest_stretch)) {
  require_room(bytes_);
  const auto pages = std::make_shared<detail::page_mapping>(bytes_);
  if (node && !detail::place_on_node(*node, pages->data(), bytes_)) {
    throw out_of_memory("the system does not let this process choose a node");
  }
  data_ = {pages->data(), [pages](std::byte* /*data*/) {}};
  fill_random(all());
}

arena::arena(memory_kind kind, std::size_t longest_stretch, pin_flags flags, cache_state cache)
    : kind_(kind),
      cpu_reads_(kind != memory_kind::device && !detail::has(flags, pin_flags::write_combined)),
      bytes_(longest_stretch) {
  require_room(bytes_);
  // The CPU does not cache write-combined memory, and managed memory is placed by its case.
  if (cache == cache_state::cold && kind != memory_kind::managed &&
      !detail::has(flags, pin_flags::write_combined)) {
    bytes_ = beyond_caches(bytes_);
  }
  if (kind == memory_kind::pageable) {
    data_ = {new std::byte[bytes_], std::default_delete<std::byte[]>()};
  } else {
    data_ = {static_cast<std::byte*>(detail::active_backend().allocate(kind, bytes_, flags)),
             [kind](std::byte* data) {
               detail::attempt([&] { detail::active_backend().release(kind, data); });
             }};
  }
  if (kind != memory_kind::device) {
    fill_random({data(), bytes_});
    return;
  }
  host_array<std::byte> random(bytes_);
  fill_random(random);
  copy_bytes(random.data(), data(), bytes_);
}

std::byte* arena::next(std::size_t bytes) {
  if (cursor_ + bytes > bytes_) {
    cursor_ = 0;
  }
  // The gap keeps prefetchers from warming the next stretch.
  constexpr std::size_t gap = 64 * detail::kib;
  return data() + std::exchange(cursor_, cursor_ + detail::round_up(bytes, gap) + gap);
}

void arena::spoil(std::byte* stretch, std::size_t bytes) const {
  constexpr std::byte spoiled{0xa5};
  if (kind_ == memory_kind::device) {
    const detail::device_scope scope(device_);
    peers::memset(stretch, spoiled, bytes);
  } else {
    for_each_part(bytes, [=](std::size_t first, std::size_t count) {
      std::fill_n(stretch + first, count, spoiled);
    });
  }
}

std::span<const std::byte> arena::read(const std::byte* stretch, std::size_t bytes) {
  if (cpu_reads_) {
    return {stretch, bytes};
  }
  if (bytes > read_back_.size()) {
    read_back_ = host_array<std::byte>(bytes);
    fill_random(read_back_);
  }
  const detail::device_scope scope(device_);
  device_array<std::byte> by_way_of;
  if (kind_ != memory_kind::device) {
    by_way_of = device_array<std::byte>(bytes);
    peers::memcpy(stretch, by_way_of.data(), bytes);
    stretch = by_way_of.data();
  }
  peers::memcpy(stretch, read_back_.data(), bytes);
  return {read_back_.data(), bytes};
}

}  // namespace ferry::tools
