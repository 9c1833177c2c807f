#include "memory/tile_log.hpp"

#include "system/progress_hook.hpp"

#include <ferry/error.hpp>

#include <cstring>

namespace ferry::detail {
namespace {

/// A log takes no smaller block, unless it needs no more. Each block costs a DMA.
constexpr std::size_t smallest_block = 256 * kib;

compressed_pool::block take_table(std::size_t tiles) {
  const std::size_t bytes = padded((tiles + 2) * sizeof(std::uint64_t));
  const compressed_pool::block table = compressed_pool::get().take(bytes, bytes);
  std::memset(table.data, 0, bytes);
  return table;
}

bool kernels_can_use(const std::optional<context>& pinned_by) {
  return pinned_by && pinned_by->exists();
}

}  // namespace

tile_log::tile_log(std::size_t tiles) : tiles_(tiles), table_(take_table(tiles)) {}

tile_log::~tile_log() {
  if (!is_complete_) {
    give_back(0, capacity());
  }
  compressed_pool::get().give_back(pinned_extents_.data, pinned_extents_.bytes);
  compressed_pool::get().give_back(table_.data, table_.bytes);
}

void tile_log::grow(std::uint64_t bytes) {
  while (capacity() < bytes) {
    const std::size_t missing = bytes - capacity();
    append(compressed_pool::get().take(missing, std::min(missing, smallest_block)));
  }
}

bool tile_log::reserve_for_kernel(std::uint64_t bytes) {
  compressed_pool& pool = compressed_pool::get();
  if (bytes > pinned_reservation::limit() || !kernels_can_use(table_.pinned_by)) {
    return false;
  }
  while (capacity() < bytes) {
    progress_hook::poll();
    const std::size_t missing = bytes - capacity();
    const auto taken = pool.take_pinned(missing, std::min(missing, smallest_block));
    if (!taken) {
      return false;
    }
    append(*taken);
  }
  const std::span extents = std::as_bytes(std::span(extents_));
  pinned_extents_ = pool.take(extents.size(), extents.size());
  std::ranges::copy(extents, pinned_extents_.data);
  return kernels_can_use(pinned_extents_.pinned_by) &&
         std::ranges::all_of(pinned_by_, [&](const std::optional<context>& each) {
           return each == table_.pinned_by;
         });
}

void tile_log::append(const compressed_pool::block& taken) {
  const std::uint64_t end = capacity() + taken.bytes;
  extents_.back().data = taken.data;
  pinned_by_.push_back(taken.pinned_by);
  extents_.push_back({end, nullptr});
}

void tile_log::complete() noexcept {
  std::shared_ptr<owned_event> ended;
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(is_complete_, true)) {
      return;
    }
    ended.swap(writing_);
  }
  give_back(offsets()[tiles_], capacity());
  for (const auto& [first, end] : released_early_) {
    give_back(offsets()[first], offsets()[end]);
  }
}

std::shared_ptr<owned_event> tile_log::unfinished_write() {
  std::unique_lock lock(mutex_);
  std::shared_ptr<owned_event> end = writing_;
  lock.unlock();
  if (end == nullptr) {
    return nullptr;
  }
  if (!end->home().exists()) {
    throw error(
        "ferry: a compressed array's device was reset before the copy into it was waited for, so "
        "its contents are lost; wait for a transfer before a reset");
  }
  if (!end->home().gpu().done(end->get())) {
    return end;
  }
  complete();
  return nullptr;
}

void tile_log::wait_until_complete() {
  if (const std::shared_ptr<owned_event> end = unfinished_write()) {
    end->home().gpu().synchronize(end->get());
    complete();
  }
}

log_copy tile_log::kernel_copy(const std::uint64_t* offsets, std::size_t tiles,
                               std::byte* stored) const noexcept {
  return {reinterpret_cast<const log_extent*>(pinned_extents_.data), pinned_by_.size(), offsets,
          tiles, stored};
}

void tile_log::release(std::size_t first_tile, std::size_t end_tile) noexcept {
  // A forked child has neither the table's pages nor the thread that may hold the mutex.
  if (cuda_unavailable()) {
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    if (!is_complete_) {
      ignore_errors([&] { released_early_.emplace_back(first_tile, end_tile); });
      return;
    }
  }
  give_back(offsets()[first_tile], offsets()[end_tile]);
}

void tile_log::give_back(std::uint64_t begin, std::uint64_t end) const noexcept {
  for_each_block(begin, end, [](const compressed_pool::block& part) {
    compressed_pool::get().give_back(part.data, part.bytes);
  });
}

}  // namespace ferry::detail
