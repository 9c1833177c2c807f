#pragma once

#include "backend/backend.hpp"

#include <cuda.h>

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

namespace ferry::tools {

/// The back end that `ferry run` uses inside another program. It calls only the driver API, since a
/// second CUDA runtime would create and retain contexts of its own. It never launches a kernel or
/// allocates device memory.
///
/// Each of its device numbers stands for one of the program's contexts, so that every context gets
/// its own staging buffers and streams.
class driver_backend final : public detail::backend {
 public:
  /// Returns the only instance, which is also the engine library's `active_backend`.
  [[nodiscard]] static driver_backend& get();

  /// Whether `stream` belongs to the current context, and that is not a green context. The stream
  /// must not be capturing, because this query would invalidate the capture.
  [[nodiscard]] static bool is_in_current_context(CUstream stream);
  /// Gives the current context a slot, and makes that slot this thread's current device. Returns
  /// false if all the slots of its GPU are taken.
  [[nodiscard]] bool enter_current_context();
  [[nodiscard]] std::uint64_t id_of(CUcontext context);
  void forget(std::uint64_t destroyed);

  /// Whether the device memory at `address` belongs to the current context, or to a pool of its
  /// GPU.
  [[nodiscard]] bool owns(const void* address);

  void exchange_capture_mode(CUstreamCaptureMode& mode) noexcept;

  detail::backend_kind kind() const noexcept override { return detail::backend_kind::cuda; }
  int device_count() const noexcept override { return static_cast<int>(slots_.size()); }
  const detail::device_properties& properties(int device) override;
  int current_device() override;
  std::uint64_t context_id(int device) noexcept override;
  void register_host(void* data, std::size_t bytes, pin_flags flags) override;
  void unregister_host(void* data) override;
  detail::pointer_info locate(const void* address) override;
  cudaStream_t create_stream(bool urgent) override;
  void destroy(cudaStream_t stream) override;
  bool is_capturing(cudaStream_t stream) override;
  void synchronize(cudaStream_t stream) override;
  cudaEvent_t create_event(bool timed) override;
  void destroy(cudaEvent_t event) override;
  void record(cudaEvent_t event, cudaStream_t stream) override;
  bool done(cudaEvent_t event) override;
  void synchronize(cudaEvent_t event) override;
  void copy(const void* src, void* dst, std::size_t bytes, cudaStream_t stream) override;
  void copy_rows(const detail::piece& rows, cudaStream_t stream) override;

 private:
  static constexpr int contexts_per_gpu = 4;

  struct context_slot {
    CUcontext context = nullptr;
    std::atomic<std::uint64_t> id = 0;
  };

  driver_backend();

  // Staging needs none of these, and a copy that came to need one would go to the driver.
  [[noreturn]] static void refuse();
  void set_device(int) override { refuse(); }
  void synchronize_device() override { refuse(); }
  std::size_t free_device_bytes() override { refuse(); }
  void* allocate(detail::memory_kind, std::size_t, pin_flags) override { refuse(); }
  void release(detail::memory_kind, void*) override { refuse(); }
  void* allocate_ordered(std::size_t, cudaStream_t) override { refuse(); }
  void release_ordered(void*, cudaStream_t) override { refuse(); }
  detail::pool_usage ordered_pool_usage(int) override { refuse(); }
  void trim_ordered_pool(int, std::size_t) override { refuse(); }
  void prefetch(const void*, std::size_t, int, cudaStream_t) override { refuse(); }
  void advise(const void*, std::size_t, advice, int, bool) override { refuse(); }
  int device_of(cudaStream_t) override { refuse(); }
  bool done(cudaStream_t) override { refuse(); }
  void wait(cudaStream_t, cudaEvent_t) override { refuse(); }
  bool record_device(cudaEvent_t) override { refuse(); }
  double seconds_between(cudaEvent_t, cudaEvent_t) override { refuse(); }
  void copy_peer(const detail::piece&, int, int, cudaStream_t) override { refuse(); }
  bool try_copy_and_wait(const void*, void*, std::size_t) override { refuse(); }
  void copy_block(const detail::array_block&, detail::side, cudaStream_t) override { refuse(); }
  void copy_strided(const detail::piece&, cudaStream_t) override { refuse(); }
  void copy_segments(std::span<const detail::piece>, cudaStream_t) override { refuse(); }
  void fill(std::byte*, const detail::shape&, std::span<const std::byte>, cudaStream_t) override {
    refuse();
  }
  void add(const detail::addition&, cudaStream_t) override { refuse(); }
  void matmul(const detail::matrix_product&, cudaStream_t) override { refuse(); }
  cudaArray_t create_array(const cudaChannelFormatDesc&, cudaExtent, bool) override { refuse(); }
  void destroy(cudaArray_t) override { refuse(); }
  cudaTextureObject_t create_texture(const cudaResourceDesc&, const cudaTextureDesc&) override {
    refuse();
  }
  void destroy_texture(cudaTextureObject_t) override { refuse(); }
  cudaSurfaceObject_t create_surface(cudaArray_t) override { refuse(); }
  void destroy_surface(cudaSurfaceObject_t) override { refuse(); }

  std::vector<detail::device_properties> gpus_;
  std::mutex mutex_;
  std::vector<context_slot> slots_;
};

}  // namespace ferry::tools
