#pragma once

#include "plan/footprint.hpp"

#include <ferry/detail/buffer.hpp>

namespace ferry::detail {

/// Device and managed memory is reserved in aligned frames of this size, so a frame that holds
/// pageable memory holds none of it.
inline constexpr std::size_t device_frame_bytes = std::size_t{2} << 20U;

/// What the driver knows of one address.
struct pointer_info {
  memory_kind kind = memory_kind::pageable;
  int device = -1;
  /// The allocation around the address. Empty for pageable memory.
  const std::byte* begin = nullptr;
  std::size_t bytes = 0;
  /// The address that the current device's kernels would use, if they can reach it.
  void* device_address = nullptr;
  /// Pinned so that the GPU may only read it.
  bool read_only = false;
};

/// The facts about one GPU that routes depend on.
struct link_facts {
  /// The longest pitch that a 2D DMA takes.
  std::ptrdiff_t max_pitch;
  /// The GPU reads pageable memory as fast as pinned, as on Grace Hopper.
  bool uses_host_page_tables;
  /// How many threads can pack for it.
  int threads;
};

/// All that the planner may ask about the machine. A test can answer without a back end.
class machine_facts {
 public:
  virtual ~machine_facts() = default;

  /// What is known of the first byte of `range`.
  [[nodiscard]] virtual pointer_info locate(interval range) const = 0;
  [[nodiscard]] virtual link_facts link(int device) const = 0;
};

}  // namespace ferry::detail
