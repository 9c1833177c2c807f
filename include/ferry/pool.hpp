#pragma once

#include <ferry/detail/config.hpp>

#include <cstddef>

namespace ferry {

/// The memory that ferry holds in this process, in bytes.
struct pool_stats {
  /// Pinned arrays, allocators and registrations that are alive, and compressed arrays at their
  /// stored size.
  std::size_t pinned_in_use = 0;
  /// Released pinned blocks, kept for reuse, and the gaps between compressed arrays.
  std::size_t pinned_cached = 0;
  /// The staging rings of `copy`.
  std::size_t pinned_staging = 0;
  /// The budget for the three together.
  std::size_t pinned_limit = 0;
  /// Stream-ordered device arrays that are alive, over all GPUs.
  std::size_t device_in_use = 0;
  /// What the device pools keep for reuse.
  std::size_t device_cached = 0;
};

[[nodiscard]] FERRY_API pool_stats stats();

/// Returns every cached block and idle staging ring to the system. Waits for queued GPU work.
FERRY_API void trim();

}  // namespace ferry
