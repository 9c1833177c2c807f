#pragma once

#include "backend/context.hpp"

#include <ferry/detail/buffer.hpp>

#include <atomic>

namespace ferry::detail {

/// Memory for an array that other libraries may be handed. It is valid on every stream at once,
/// yet device memory comes from the pool, and releasing it does not stall the caller.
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
