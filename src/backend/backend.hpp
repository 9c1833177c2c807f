#pragma once

#include "backend/arithmetic.hpp"
#include "backend/device_properties.hpp"
#include "plan/interval.hpp"
#include "plan/shape.hpp"
#include "system/settings.hpp"

#include <ferry/detail/buffer.hpp>
#include <ferry/managed.hpp>
#include <ferry/pin_flags.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace ferry::detail {

/// What the driver knows of one address.
struct pointer_info {
  memory_kind kind = memory_kind::pageable;
  int device = -1;
  /// The allocation around the address. Empty for pageable memory.
  const std::byte* begin = nullptr;
  std::size_t bytes = 0;
  /// The address that the current device's kernels would use, if they can reach it.
  void* device_address = nullptr;
};

/// The longest value that `backend::fill` takes.
inline constexpr std::ptrdiff_t longest_fill_value = 128;

/// The most unused memory that a device's stream-ordered pool keeps.
inline constexpr std::size_t pool_retention = gib;

struct pool_usage {
  std::size_t in_use = 0;
  std::size_t reserved = 0;
};

/// A block of a CUDA array, in elements, and the same block in pitched memory.
struct array_block {
  cudaArray_t array;
  cudaPos origin;
  cudaExtent extent;
  cudaPitchedPtr memory;
};

/// All that ferry asks of a GPU. Calls mean what CUDA's do, act on the current device unless they
/// name one, and throw as `ferry::check` does.
class backend {
 public:
  backend() = default;
  backend(const backend&) = delete;
  backend& operator=(const backend&) = delete;
  virtual ~backend() = default;

  [[nodiscard]] virtual backend_kind kind() const noexcept = 0;

  // Devices
  [[nodiscard]] virtual int device_count() const noexcept = 0;
  [[nodiscard]] virtual const device_properties& properties(int device) = 0;
  [[nodiscard]] virtual int current_device() = 0;
  virtual void set_device(int device) = 0;
  /// Differs after every reset of the device, and is 0 while it has no context.
  [[nodiscard]] virtual std::uint64_t context_id(int device) noexcept = 0;
  virtual void synchronize_device() = 0;
  [[nodiscard]] virtual std::size_t free_device_bytes() = 0;

  // Memory. `allocate(pinned)` is CUDA's own pinned memory.
  [[nodiscard]] virtual void* allocate(memory_kind kind, std::size_t bytes, pin_flags flags) = 0;
  virtual void release(memory_kind kind, void* data) = 0;
  [[nodiscard]] virtual void* allocate_ordered(std::size_t bytes, cudaStream_t stream) = 0;
  virtual void release_ordered(void* data, cudaStream_t stream) = 0;
  [[nodiscard]] virtual pool_usage ordered_pool_usage(int device) = 0;
  /// Releases unused memory until the pool holds at most `kept` bytes, used ones included.
  virtual void trim_ordered_pool(int device, std::size_t kept) = 0;
  virtual void register_host(void* data, std::size_t bytes, pin_flags flags) = 0;
  virtual void unregister_host(void* data) = 0;
  [[nodiscard]] virtual pointer_info locate(const void* address) = 0;
  /// `device` may be `cudaCpuDeviceId`.
  virtual void prefetch(const void* data, std::size_t bytes, int device, cudaStream_t stream) = 0;
  virtual void advise(const void* data, std::size_t bytes, advice hint, int device, bool set) = 0;

  // Streams, which are all non-blocking, and events
  [[nodiscard]] virtual cudaStream_t create_stream(bool urgent) = 0;
  virtual void destroy(cudaStream_t stream) = 0;
  [[nodiscard]] virtual int device_of(cudaStream_t stream) = 0;
  [[nodiscard]] virtual bool is_capturing(cudaStream_t stream) = 0;
  [[nodiscard]] virtual bool done(cudaStream_t stream) = 0;
  virtual void synchronize(cudaStream_t stream) = 0;
  virtual void wait(cudaStream_t stream, cudaEvent_t event) = 0;
  [[nodiscard]] virtual cudaEvent_t create_event(bool timed) = 0;
  virtual void destroy(cudaEvent_t event) = 0;
  virtual void record(cudaEvent_t event, cudaStream_t stream) = 0;
  /// Records the work on all the device's streams. False if the driver is too old to.
  [[nodiscard]] virtual bool record_device(cudaEvent_t event) = 0;
  [[nodiscard]] virtual bool done(cudaEvent_t event) = 0;
  virtual void synchronize(cudaEvent_t event) = 0;
  [[nodiscard]] virtual double seconds_between(cudaEvent_t start, cudaEvent_t end) = 0;

  // DMA
  virtual void copy(const void* src, void* dst, std::size_t bytes, cudaStream_t stream) = 0;
  /// Between two GPUs, with or without peer access. `copy` cannot take pool memory across.
  virtual void copy_peer(const piece& part, int src_device, int dst_device,
                         cudaStream_t stream) = 0;
  /// Waits for the legacy stream, copies on it and waits again. False, with nothing written, if
  /// the driver refuses the ranges.
  [[nodiscard]] virtual bool try_copy_and_wait(const void* src, void* dst, std::size_t bytes) = 0;
  /// One axis, with both strides from the run's length up to `most_pitch`.
  virtual void copy_rows(const piece& rows, cudaStream_t stream) = 0;
  /// `array_side` says whether the array is read or written.
  virtual void copy_block(const array_block& block, side array_side, cudaStream_t stream) = 0;

  // Kernels, which take only memory that the current device can reach
  virtual void copy_strided(const piece& part, cudaStream_t stream) = 0;
  /// Contiguous pieces. The list is consumed by the call.
  virtual void copy_segments(std::span<const piece> segments, cudaStream_t stream) = 0;
  /// Repeats `value` over the destination side of `form`, whose run is a multiple of it.
  virtual void fill(std::byte* dst, const shape& form, std::span<const std::byte> value,
                    cudaStream_t stream) = 0;
  virtual void add(const addition& sum, cudaStream_t stream) = 0;
  virtual void matmul(const matrix_product& product, cudaStream_t stream) = 0;

  // CUDA arrays, which surfaces may use, and their readers
  [[nodiscard]] virtual cudaArray_t create_array(const cudaChannelFormatDesc& format,
                                                 cudaExtent extent, bool for_surfaces) = 0;
  virtual void destroy(cudaArray_t array) = 0;
  [[nodiscard]] virtual cudaTextureObject_t create_texture(const cudaResourceDesc& source,
                                                           const cudaTextureDesc& sampling) = 0;
  virtual void destroy_texture(cudaTextureObject_t texture) = 0;
  [[nodiscard]] virtual cudaSurfaceObject_t create_surface(cudaArray_t array) = 0;
  virtual void destroy_surface(cudaSurfaceObject_t surface) = 0;
};

/// The back end that `FERRY_BACKEND` names, started on first use and never destroyed.
///
/// @throws no_device without a GPU; error in a child forked after it started.
[[nodiscard]] backend& active_backend();

/// Whether `active_backend` has succeeded in this process or before its fork.
[[nodiscard]] bool backend_started() noexcept;

/// For the command line: without a GPU and without `FERRY_BACKEND`, use the host back end.
/// Call it before anything else.
void allow_host_fallback() noexcept;

}  // namespace ferry::detail
