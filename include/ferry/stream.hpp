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
  stream_ref(cudaStream_t handle, bool per_thread = detail::per_thread_default) noexcept
      : handle_(handle != nullptr ? handle : default_handle(per_thread)) {}

  /// From anything that converts to a handle, such as `ferry::stream` or RMM's stream view.
  template <class Stream>
    requires(std::is_class_v<Stream> && std::convertible_to<const Stream&, cudaStream_t>)
  stream_ref(const Stream& stream, bool per_thread = detail::per_thread_default)
      : stream_ref(static_cast<cudaStream_t>(stream), per_thread) {}

  [[nodiscard]] cudaStream_t get() const noexcept { return handle_; }

  /// Waits for everything queued on the stream.
  void synchronize() const;

  /// Whether everything queued on the stream has ended.
  [[nodiscard]] bool done() const;

  /// Holds back later work on the stream until the last recording of `marker` has passed.
  void wait(const event& marker) const;

 private:
  static cudaStream_t default_handle(bool per_thread) noexcept {
    return per_thread ? cudaStreamPerThread : cudaStreamLegacy;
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

/// Owns a non-blocking stream. Queued work still ends after the stream is destroyed.
class FERRY_API stream {
 public:
  explicit stream(device_id device = current_device());

  [[nodiscard]] cudaStream_t get() const noexcept { return stream_->handle; }
  [[nodiscard]] device_id device() const noexcept { return stream_->device; }

  /// For kernel launches and CUDA calls.
  operator cudaStream_t() const noexcept { return get(); }

  void synchronize() const { stream_ref(get(), false).synchronize(); }
  [[nodiscard]] bool done() const { return stream_ref(get(), false).done(); }
  void wait(const event& marker) const { stream_ref(get(), false).wait(marker); }

 private:
  detail::owned<detail::on_device<cudaStream_t>> stream_;
};

}  // namespace ferry
