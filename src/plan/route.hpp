#pragma once

#include "plan/shape.hpp"

#include <ferry/detail/buffer.hpp>

#include <string_view>

namespace ferry::detail {

/// Where one side of a piece lives.
struct place {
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
  friend bool operator==(const place&, const place&) = default;
};

enum class route : unsigned char {
  /// Host to host, on the workers.
  cpu,
  /// On the caller's stream, by DMA or by a kernel.
  direct,
  /// On the caller's stream, by DMA alone, since kernels cannot reach the pinned side.
  dma,
  /// On the caller's stream, from one GPU to another.
  peer,
  /// Through the pinned ring.
  staged_up,
  staged_down,
  /// Gathered on one GPU, sent dense, and spread on the other.
  relay,
};

[[nodiscard]] std::string_view name_of(route way) noexcept;

[[nodiscard]] constexpr bool runs_on_stream(route way) noexcept {
  return way == route::direct || way == route::dma || way == route::peer;
}

/// The shortest contiguous run of pinned memory that the GPU reads, or writes, faster than the
/// workers can pack it.
struct route_limits {
  std::ptrdiff_t shortest_direct_read;
  std::ptrdiff_t shortest_direct_write;
};

/// Under `capturing`, prefers a slower route that a graph can replay.
[[nodiscard]] route choose_route(const place& src, const place& dst, const shape* strided,
                                 bool capturing, const route_limits& limits) noexcept;

/// The GPU that does the work, or -1 between host memories.
[[nodiscard]] int working_device(const place& src, const place& dst) noexcept;

}  // namespace ferry::detail
