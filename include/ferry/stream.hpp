#pragma once

#include <ferry/detail/config.hpp>
#include <ferry/detail/resource.hpp>
#include <ferry/device.hpp>

#include <cuda_runtime_api.h>

#include <concepts>
#include <cstddef>
#include <type_traits>

namespace ferry {

class event;

/// Names a stream without owning it. Handle 0 is the default stream of the caller's own file.
class FERRY_API stream_ref {
 public:
  stream_ref(cudaStream_t handle, detail::stream_zero zero = detail::callers_stream_zero) noexcept
      : handle_(handle != nullptr ? handle : default_handle(zero)) {}

  /// From anything that converts to a handle, such as `ferry::stream` or RMM's stream view.
  template <class Stream>
    requires(std::is_class_v<Stream> && std::convertible_to<const Stream&, cudaStream_t>)
  stream_ref(const Stream& stream, detail::stream_zero zero = detail::callers_stream_zero)
      : stream_ref(static_cast<cudaStream_t>(stream), zero) {}

  [[nodiscard]] cudaStream_t get() const noexcept { return handle_; }

  /// Waits for everything queued on the stream.
  void synchronize() const;

  /// Whether everything queued on the stream has ended.
  [[nodiscard]] bool done() const;

  /// Holds back later work on the stream until the last recording of `marker` has passed.
  void wait(const event& marker) const;

 private:
  static cudaStream_t default_handle(detail::stream_zero zero) noexcept {
    return zero == detail::stream_zero::per_thread ? cudaStreamPerThread : cudaStreamLegacy;
  }

  cudaStream_t handle_;
};

namespace detail {

template <class Handle>
struct on_device {
  Handle handle{};
  device_id device;
};

}  // namespace detail

/// Owns a non-blocking stream. Queued work still ends after the stream is destroyed. One that was
/// moved from holds handle 0.
class FERRY_API stream {
 public:
  explicit stream(device_id device = current_device());

  [[nodiscard]] cudaStream_t get() const noexcept { return stream_->handle; }
  [[nodiscard]] device_id device() const noexcept { return stream_->device; }

  /// For kernel launches and CUDA calls.
  operator cudaStream_t() const noexcept { return get(); }

  void synchronize() const { ref().synchronize(); }
  [[nodiscard]] bool done() const { return ref().done(); }
  void wait(const event& marker) const { ref().wait(marker); }

 private:
  [[nodiscard]] stream_ref ref() const noexcept { return {get(), detail::stream_zero::legacy}; }

  detail::owned<detail::on_device<cudaStream_t>> stream_;
};

}  // namespace ferry
