#include "engine/operation.hpp"

#include "backend/handles.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

namespace ferry::detail {

operation::operation(cudaStream_t stream, completion until)
    : stream_(stream),
      until_(until),
      capturing_(gpu_.is_capturing(stream)),
      callers_device_(gpu_.device_count() > 1 && is_default_stream(stream) ? gpu_.current_device()
                                                                           : -1) {}

operation::~operation() {
  if (queued_ && !capturing_) {
    attempt([this] { synchronize(); });
  }
}

void operation::involve(const place& memory) {
  host_may_touch_ = host_may_touch_ || memory.kind != memory_kind::device;
  if (memory.kind == memory_kind::pageable) {
    refuse_capture("ordinary host memory, which the CPU must stage");
  } else if (memory.kind == memory_kind::managed) {
    refuse_capture("managed memory");
  }
  // Someone who names no stream expects to be ordered with the default stream of the memory's own
  // GPU too.
  if (memory.on_gpu() && callers_device_ >= 0 && !capturing_ && memory.device != callers_device_ &&
      std::ranges::count(joined_devices_, memory.device) == 0) {
    std::unique_ptr<owned_event> theirs;
    {
      const device_scope scope(memory.device);
      theirs = mark_end_of(stream_);
    }
    gpu_.wait(stream_, theirs->get());
    joined_devices_.push_back(memory.device);
    drained_ = false;
  }
}

void operation::refuse_capture(std::string_view what) const {
  if (capturing_) {
    throw invalid_argument(fmt::format(
        "ferry: the stream is being captured, and a graph cannot replay {}; capture only "
        "copy_async between device and pinned memory, or copy before the capture",
        what));
  }
}

void operation::refuse_capture_if_waiting() const {
  if (until_ != completion::nothing) {
    refuse_capture("a copy that its caller may wait for");
  }
}

void operation::drain() {
  if (!drained_) {
    synchronize();
    drained_ = true;
  }
}

void operation::synchronize() {
  // A default stream's handle names the stream of whichever device is current.
  std::optional<device_scope> scope;
  if (callers_device_ >= 0) {
    scope.emplace(callers_device_);
  }
  gpu_.synchronize(stream_);
}

cudaStream_t operation::stream_for_dma() noexcept {
  queued_ = true;
  return stream_;
}

void operation::on_device(int device, const std::function<void(cudaStream_t)>& queue) {
  queued_ = true;
  if (gpu_.device_of(stream_) == device) {
    const device_scope scope(device);
    queue(stream_);
    return;
  }
  const auto before = mark_end_of(stream_);
  std::unique_ptr<owned_event> after;
  {
    const device_scope scope(device);
    const owned_stream detour;
    gpu_.wait(detour.get(), before->get());
    try {
      queue(detour.get());
      after = mark_end_of(detour.get());
    } catch (...) {
      attempt([&] { gpu_.synchronize(detour.get()); });
      throw;
    }
  }
  try {
    gpu_.wait(stream_, after->get());
  } catch (...) {
    attempt([&] { gpu_.synchronize(after->get()); });
    throw;
  }
}

void operation::run_kernel(int device, const std::function<void(cudaStream_t)>& queue) {
  if (until_ == completion::everything) {
    refuse_capture("a call that waits; pass it the stream");
  }
  on_device(device, queue);
  static_cast<void>(finish());
}

transfer operation::finish() {
  transfer result;
  if (queued_ && !capturing_) {
    if (until_ == completion::nothing) {
      result = transfer(mark_end_of(stream_));
    } else if (until_ == completion::everything || host_may_touch_) {
      synchronize();
      joined_devices_.clear();
    }
    for (const int device : joined_devices_) {
      const auto ours = mark_end_of(stream_);
      const device_scope scope(device);
      gpu_.wait(stream_, ours->get());
    }
  }
  queued_ = false;
  return result;
}

}  // namespace ferry::detail
