#pragma once

#include "engine/ends.hpp"
#include "plan/leg.hpp"

#include <utility>

namespace ferry::detail {

/// Copies host memory on this thread. Streaming stores are left for the caller to fence.
void copy_piece(const piece& part, stores kind) noexcept;

/// Copies between host memories, with the workers next to `device`.
void copy_with_workers(piece_range pieces, int device);

/// The same between any two host ends.
void move_with_workers(const host_end& reader, const host_end& writer, std::ptrdiff_t bytes,
                       int device);

/// Faults in large destinations that were never touched, on the workers next to `device`.
void prefault_destinations(piece_range pieces, int device);

/// Host memory in any shape.
class host_memory_end final : public host_end {
 public:
  explicit host_memory_end(leg memory) : memory_(std::move(memory)) {}

  [[nodiscard]] std::byte* dense() const noexcept override { return memory_.dense(); }
  [[nodiscard]] bool chooses_stores() const noexcept override { return true; }

  void move(byte_range range, std::byte* wire, stores kind) const override;

 private:
  leg memory_;
};

}  // namespace ferry::detail
