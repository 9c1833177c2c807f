#pragma once

#include "backend/backend.hpp"
#include "engine/ends.hpp"
#include "plan/leg.hpp"

#include <utility>
#include <vector>

namespace ferry::detail {

/// Queues pieces on a stream of the current device, each by DMA or by a kernel.
class gpu_copier {
 public:
  struct reachability {
    /// Whether this device's kernels can reach both sides.
    bool kernels = true;
    bool crosses_link = false;
    /// The side that kernels walk in memory order.
    side lead = side::dst;
  };

  gpu_copier(cudaStream_t stream, reachability sides) : stream_(stream), sides_(sides) {}

  /// Does not keep the piece's shape.
  void add(const piece& part);

  /// Queues the small pieces that `add` has gathered. Call it last.
  void flush();

 private:
  void add_contiguous(const piece& part);
  void add_by_dma(const piece& part);
  [[nodiscard]] bool dma_takes(const axis& along, std::ptrdiff_t run);

  backend& gpu_ = active_backend();
  cudaStream_t stream_;
  reachability sides_;
  std::vector<piece> gathered_;
  bool started_ = false;
};

/// Device or managed memory in any shape.
class device_memory_end final : public device_end {
 public:
  explicit device_memory_end(leg memory) : memory_(std::move(memory)) {}

  [[nodiscard]] bool takes_any_wire() const noexcept override { return memory_.dense() != nullptr; }
  void enqueue(byte_range range, std::byte* wire, cudaStream_t stream) const override;

 private:
  leg memory_;
};

}  // namespace ferry::detail
