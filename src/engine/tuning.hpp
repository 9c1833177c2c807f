#pragma once

#include "engine/slack.hpp"
#include "plan/route.hpp"
#include "system/byte_size.hpp"
#include "system/settings.hpp"
#include "system/vector_copy.hpp"

#include <algorithm>
#include <bit>
#include <cstddef>

namespace ferry::detail {

/// Where the engine changes method. docs/performance.md says what these were measured on.
struct tuning {
  /// Smaller dense copies go straight to the driver, which is done before a worker would wake.
  std::ptrdiff_t smallest_staged = 1 * mib;
  /// The driver is faster down than up, and so stays ahead of sleeping workers for longer.
  std::ptrdiff_t smallest_staged_download = 2 * mib;

  /// What one thread packs at a time. Powers of two.
  std::ptrdiff_t smallest_task = 32 * kib;
  std::ptrdiff_t largest_task = 256 * kib;
  std::ptrdiff_t largest_upload_task = 128 * kib;
  /// A copy wakes one more thread for each of these.
  std::ptrdiff_t bytes_per_thread = 128 * kib;
  int most_staging_threads = most_threads;

  /// The most of the ring that one copy uses. It must outlast the workers' own caches, or DMA has
  /// to take each line from them.
  std::ptrdiff_t upload_window = 32 * mib;
  std::ptrdiff_t download_window = 64 * mib;
  /// What one DMA moves.
  std::ptrdiff_t shortest_run = 512 * kib;
  std::ptrdiff_t longest_run = 8 * mib;
  int runs_in_flight = 3;
  /// With one or two threads the link always idles, and sending each task as it is ready would
  /// take a fifth of the caller's time from packing.
  std::ptrdiff_t lone_run = 4 * mib;

  /// DMA reads the last-level cache faster than memory, but a worker's own cache at half the speed.
  /// So a large upload packs with demoted stores, if it has threads enough, since each is slower
  /// that way. It streams its ends, where the link is close behind the workers, and long ones on
  /// a CPU that cannot demote.
  std::ptrdiff_t streamed_head = demotes_stores() ? 1 * mib : 8 * mib;
  std::ptrdiff_t streamed_tail = demotes_stores() ? 2 * mib : 24 * mib;
  std::ptrdiff_t smallest_cached_upload = demotes_stores() ? 32 * mib : 64 * mib;
  int fewest_threads_for_cached_upload = 10;
  /// Demoted lines help only while they stay in that cache, which other programs share. A window
  /// of 8 MiB is 6% slower than one of 32 where both fit, and a quarter faster where only it does.
  std::ptrdiff_t demoted_window = static_cast<std::ptrdiff_t>(
      std::clamp(std::bit_floor(shared_cache_bytes() / 8), 8 * mib, 32 * mib));
  std::ptrdiff_t largest_demoted_task = 64 * kib;
  /// A read from a file stores into the worker's own cache, and on some hosts DMA from there falls
  /// to a third of the link's speed. Streaming the bytes on takes a third more CPU time, so it
  /// breaks even at a share of a quarter. A lap is one pass through the window.
  slack_limits slack_to_restream{.share = 0.4, .laps = 3};
  /// A smaller destination may well be read from the cache next.
  std::ptrdiff_t smallest_streamed_destination = 1 * mib;
  std::ptrdiff_t smallest_prefaulted = 8 * mib;

  /// Shorter contiguous pieces share a kernel launch instead of getting a DMA each.
  std::ptrdiff_t shortest_dma = 2 * mib;
  /// Narrower rows cross the link by a kernel.
  std::ptrdiff_t narrowest_dma_row = 64;
  route_limits pinned{.shortest_direct_read = 4, .shortest_direct_write = 64};

  /// One chunk of a streamed computation, over all its operands.
  std::ptrdiff_t smallest_chunk = 4 * mib;
  std::ptrdiff_t largest_chunk = 192 * mib;
};

/// Tests and benchmarks change these, while no copy runs.
[[nodiscard]] inline tuning& current_tuning() noexcept {
  static tuning active;
  return active;
}

}  // namespace ferry::detail
