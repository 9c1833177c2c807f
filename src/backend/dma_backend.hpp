#pragma once

#include "backend/device_properties.hpp"
#include "plan/loop_nest.hpp"
#include "plan/machine_facts.hpp"

#include <ferry/pin_flags.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace ferry::detail {

/// The part of a back end that a staged copy needs: devices, pinned memory, streams and DMA.
/// `ferry run` implements only this part.
///
/// Calls mean what CUDA's do, act on the current device unless they name one, and throw as
/// `ferry::check` does.
class dma_backend {
 public:
  dma_backend() = default;
  dma_backend(const dma_backend&) = delete;
  dma_backend& operator=(const dma_backend&) = delete;
  virtual ~dma_backend() = default;

  [[nodiscard]] virtual int device_count() const noexcept = 0;
  [[nodiscard]] virtual const device_properties& properties(int device) = 0;
  [[nodiscard]] virtual int current_device() = 0;
  virtual void set_device(int device) = 0;
  /// Differs after every reset of the device, and is 0 while it has no context.
  [[nodiscard]] virtual std::uint64_t context_id(int device) noexcept = 0;

  /// A staged copy asks only for pinned memory, and only where it cannot register its own.
  [[nodiscard]] virtual void* allocate(memory_kind kind, std::size_t bytes, pin_flags flags) = 0;
  virtual void release(memory_kind kind, void* data) = 0;
  virtual void register_host(void* data, std::size_t bytes, pin_flags flags) = 0;
  virtual void unregister_host(void* data) = 0;
  [[nodiscard]] virtual pointer_info locate(const void* address) = 0;

  /// The stream is non-blocking.
  [[nodiscard]] virtual cudaStream_t create_stream(bool high_priority) = 0;
  virtual void destroy(cudaStream_t stream) = 0;
  [[nodiscard]] virtual bool is_capturing(cudaStream_t stream) = 0;
  virtual void synchronize(cudaStream_t stream) = 0;

  [[nodiscard]] virtual cudaEvent_t create_event(bool timed) = 0;
  virtual void destroy(cudaEvent_t event) = 0;
  virtual void record(cudaEvent_t event, cudaStream_t stream) = 0;
  [[nodiscard]] virtual bool done(cudaEvent_t event) = 0;
  virtual void synchronize(cudaEvent_t event) = 0;

  virtual void copy(const void* src, void* dst, std::size_t bytes, cudaStream_t stream) = 0;
  /// A 2D DMA. The piece has one axis, with both strides from its run up to `max_pitch`.
  virtual void copy_rows(const piece& rows, cudaStream_t stream) = 0;
};

}  // namespace ferry::detail
