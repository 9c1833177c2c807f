#pragma once

#include "plan/shape.hpp"
#include "system/settings.hpp"
#include "system/vector_copy.hpp"

#include <cuda_runtime_api.h>

#include <cstddef>

namespace ferry::detail {

// A staged copy crosses as one dense sequence of bytes, the wire. Each end moves any range of the
// wire from, or to, wherever those bytes belong.

/// The end that the CPU reads or writes.
class host_end {
 public:
  virtual ~host_end() = default;

  /// The end's own memory, if that is the wire as it stands; otherwise null.
  [[nodiscard]] virtual std::byte* dense() const noexcept { return nullptr; }

  /// The most threads that can usefully move its bytes at once.
  [[nodiscard]] virtual int most_threads() const noexcept { return detail::most_threads; }

  /// Whether `move` writes the wire with the kind of stores that it is asked for.
  [[nodiscard]] virtual bool chooses_stores() const noexcept { return false; }

  /// Moves `range`, which lies at `wire`. Many threads call it at once, so it must not call CUDA.
  virtual void move(byte_range range, std::byte* wire, stores kind) const = 0;
};

/// The end that lies on a GPU.
class device_end {
 public:
  virtual ~device_end() = default;

  /// Whether `enqueue` uses DMA alone. Otherwise its `wire` must be on the same GPU.
  [[nodiscard]] virtual bool takes_any_wire() const noexcept = 0;

  virtual void enqueue(byte_range range, std::byte* wire, cudaStream_t stream) const = 0;
};

}  // namespace ferry::detail
