#pragma once

#include "backend/context.hpp"

#include <ferry/detail/resource.hpp>

#include <memory>

namespace ferry::detail {

/// Owns a stream or an event of the device that was current when it was made.
template <class Handle>
class owned_handle : public resource {
 public:
  owned_handle(const owned_handle&) = delete;
  owned_handle& operator=(const owned_handle&) = delete;
  ~owned_handle() override {
    home_.clean_up([this](backend& gpu) { gpu.destroy(handle_); });
  }

  [[nodiscard]] Handle get() const noexcept { return handle_; }
  [[nodiscard]] const context& home() const noexcept { return home_; }

 protected:
  owned_handle(Handle (backend::*create)(bool), bool option)
      : home_(context::current()), handle_((active_backend().*create)(option)) {}

 private:
  context home_;
  Handle handle_;
};

class owned_stream : public owned_handle<cudaStream_t> {
 public:
  /// An `urgent` stream's kernels get the next multiprocessor that frees up.
  explicit owned_stream(bool urgent = false) : owned_handle(&backend::create_stream, urgent) {}
};

class owned_event : public owned_handle<cudaEvent_t> {
 public:
  explicit owned_event(bool timed = false) : owned_handle(&backend::create_event, timed) {}
};

[[nodiscard]] inline bool is_default_stream(cudaStream_t stream) noexcept {
  return stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

/// An event at the end of the work now queued on `stream`, on whichever device that is.
[[nodiscard]] std::unique_ptr<owned_event> mark_end_of(cudaStream_t stream);

/// Whether a blocking stream of the current device or a `ferry::stream` is being captured, which
/// waiting for or recording a whole device would spoil. CUDA hides the captures of other streams.
[[nodiscard]] bool capture_in_sight();

/// Keeps a `ferry::stream` alive past its owner. Null for any other stream.
[[nodiscard]] std::shared_ptr<owned_stream> share_stream(cudaStream_t stream);

}  // namespace ferry::detail
