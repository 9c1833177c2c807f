#pragma once

#include "backend/dma_backend.hpp"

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
class driver_backend final : public detail::dma_backend {
 public:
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

  int device_count() const noexcept override { return static_cast<int>(slots_.size()); }
  const detail::device_properties& properties(int device) override;
  int current_device() override;
  void set_device(int device) override;
  std::uint64_t context_id(int device) noexcept override;
  void* allocate(detail::memory_kind kind, std::size_t bytes, pin_flags flags) override;
  void release(detail::memory_kind kind, void* data) override;
  void register_host(void* data, std::size_t bytes, pin_flags flags) override;
  void unregister_host(void* data) override;
  detail::pointer_info locate(const void* address) override;
  cudaStream_t create_stream(bool high_priority) override;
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

  std::vector<detail::device_properties> gpus_;
  std::mutex mutex_;
  std::vector<context_slot> slots_;
};

}  // namespace ferry::tools
