#include "engine/stream_order.hpp"

#include "plan/route.hpp"

#include <algorithm>

namespace ferry::detail {

stream_order::stream_order(cudaStream_t stream, completion until, backend& gpu)
    : gpu_(gpu),
      stream_(stream),
      until_(until),
      capturing_(gpu.is_capturing(stream)),
      callers_device_(gpu.device_count() > 1 && is_default_stream(stream) ? gpu.current_device()
                                                                          : -1) {}

stream_order::~stream_order() {
  if (queued_ && !capturing_) {
    ignore_errors([this] { synchronize(); });
  }
}

void stream_order::use(const memory_location& memory) {
  uses_host_memory_ = uses_host_memory_ || memory.kind != memory_kind::device;
  if (capturing_) {
    require_capturable(memory);
    return;
  }
  // A caller who names no stream expects to be ordered with the default stream of the memory's own
  // GPU too.
  if (memory.on_gpu() && callers_device_ >= 0 && memory.device != callers_device_ &&
      std::ranges::count(joined_devices_, memory.device) == 0) {
    gpu_.wait(stream_, record_event(stream_, memory.device, gpu_)->get());
    joined_devices_.push_back(memory.device);
    earlier_work_ended_ = false;
  }
}

void stream_order::require_no_capture(std::string_view what) const {
  if (capturing_) {
    refuse_capture(what);
  }
}

void stream_order::wait_for_earlier_work() {
  if (!earlier_work_ended_) {
    synchronize();
    earlier_work_ended_ = true;
  }
}

std::optional<device_scope> stream_order::on_callers_device() const {
  if (callers_device_ < 0) {
    return std::nullopt;
  }
  return std::optional<device_scope>(std::in_place, callers_device_, gpu_);
}

void stream_order::synchronize() {
  const auto scope = on_callers_device();
  gpu_.synchronize(stream_);
}

bool stream_order::is_idle() const {
  const auto scope = on_callers_device();
  return gpu_.done(stream_);
}

std::uint64_t stream_order::stream_id() const {
  const auto scope = on_callers_device();
  return gpu_.stream_id(stream_);
}

cudaStream_t stream_order::stream_for_dma() noexcept {
  queued_ = true;
  return stream_;
}

void stream_order::on_device(int device, const std::function<void(cudaStream_t)>& queue) {
  queued_ = true;
  const auto callers = on_callers_device();
  if (gpu_.device_of(stream_) == device) {
    const device_scope scope(device, gpu_);
    queue(stream_);
    return;
  }
  const auto before = record_event(stream_, gpu_);
  std::unique_ptr<owned_event> after;
  {
    const device_scope scope(device, gpu_);
    const owned_stream own(false, gpu_);
    gpu_.wait(own.get(), before->get());
    try {
      queue(own.get());
      after = record_event(own.get(), gpu_);
    } catch (...) {
      ignore_errors([&] { gpu_.synchronize(own.get()); });
      throw;
    }
  }
  try {
    gpu_.wait(stream_, after->get());
  } catch (...) {
    ignore_errors([&] { gpu_.synchronize(after->get()); });
    throw;
  }
}

void stream_order::run_kernel(int device, const std::function<void(cudaStream_t)>& queue) {
  if (until_ == completion::everything) {
    require_no_capture("a call that waits; pass it the stream");
  }
  on_device(device, queue);
  finish();
}

std::unique_ptr<owned_event> stream_order::finish() {
  std::unique_ptr<owned_event> end;
  if (queued_ && !capturing_) {
    if (leaves_stream_running(until_)) {
      end = record_event(stream_, gpu_);
    } else if (until_ == completion::everything || uses_host_memory_) {
      synchronize();
      joined_devices_.clear();
    }
    for (const int device : joined_devices_) {
      const auto ours = record_event(stream_, gpu_);
      const device_scope scope(device, gpu_);
      gpu_.wait(stream_, ours->get());
    }
  }
  queued_ = false;
  return end;
}

}  // namespace ferry::detail
