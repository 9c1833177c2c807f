#pragma once

#include "plan/pack_map.hpp"
#include "system/settings.hpp"
#include "system/vector_copy.hpp"

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

// A staged copy crosses as one dense sequence of bytes. A packer moves any range of that sequence
// between a buffer and one side of the copy: it packs a source, and unpacks into a destination.
namespace ferry::detail {

/// A packer that runs on the CPU.
class host_packer {
 public:
  virtual ~host_packer() = default;

  /// The side's own memory, if that holds the sequence as it is; otherwise null.
  [[nodiscard]] virtual std::byte* dense() const noexcept { return nullptr; }

  /// The most threads that can usefully move its bytes at once.
  [[nodiscard]] virtual int max_threads() const noexcept { return detail::max_threads; }

  /// Whether `move` packs with the kind of stores that it is asked for.
  [[nodiscard]] virtual bool chooses_stores() const noexcept { return false; }

  /// Moves `range`, which lies at `packed`. Many threads call it at once. It must not call CUDA.
  virtual void move(byte_range range, std::byte* packed, stores kind) const = 0;
};

/// A packer that queues work on a GPU.
class device_packer {
 public:
  virtual ~device_packer() = default;

  /// Whether `enqueue` uses DMA alone. Otherwise `packed` must be memory of the same GPU.
  [[nodiscard]] virtual bool uses_dma_only() const noexcept = 0;

  virtual void enqueue(byte_range range, std::byte* packed, cudaStream_t stream) const = 0;
};

/// An open file, as one side of a copy.
class file_access {
 public:
  virtual ~file_access() = default;

  /// A packer for the offsets in `map`. The file must outlive it.
  [[nodiscard]] virtual std::unique_ptr<host_packer> packer(pack_map map) const = 0;
};

}  // namespace ferry::detail
