#pragma once

#include "backend/context.hpp"

#include <ferry/detail/buffer.hpp>

#include <atomic>

namespace ferry::detail {

/// Memory for an array that other libraries may be handed. It is valid on every stream at once,
/// yet device memory comes from the pool, and releasing it stalls the caller only if the pool
/// would otherwise keep too much. Forked children can read the pinned kind.
class exported_memory {
 public:
  /// On the current device, unless it is pageable.
  exported_memory(memory_kind kind, std::size_t bytes);
  exported_memory(const exported_memory&) = delete;
  exported_memory& operator=(const exported_memory&) = delete;
  ~exported_memory();

  [[nodiscard]] void* data() const noexcept { return data_; }

  /// From now on work may be queued that uses it, so its reuse will wait for all streams.
  void expose() noexcept { exposed_ = true; }

  /// Whether its destruction marks or waits for the work on every stream.
  [[nodiscard]] bool release_marks_all_work() const noexcept {
    return exposed_ || pooled_bytes_ == 0;
  }

  /// The released blocks that are kept for reuse, which CUDA's pool counts as in use.
  [[nodiscard]] static std::size_t spare_bytes();
  static void release_spares();

 private:
  void* data_ = nullptr;
  buffer unpooled_;
  /// Of pooled memory.
  context home_;
  std::size_t pooled_bytes_ = 0;
  std::atomic<bool> exposed_ = false;
};

}  // namespace ferry::detail
