#include "backend/context.hpp"

#include "system/process.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

namespace ferry::detail {

void require_device(int device, const dma_backend& gpu) {
  const int count = gpu.device_count();
  if (device < 0 || device >= count) {
    throw invalid_argument(fmt::format(
        "ferry: device {} does not exist; this process sees {}, numbered from 0", device, count));
  }
}

device_scope::device_scope(int device, dma_backend& gpu) : gpu_(gpu) {
  require_device(device, gpu);
  if (const int before = gpu.current_device(); before != device) {
    gpu.set_device(device);
    restore_ = before;
  }
}

device_scope::~device_scope() {
  if (restore_ >= 0) {
    ignore_errors_and_retry([this] { gpu_.set_device(restore_); });
  }
}

context context::current(dma_backend& gpu) {
  const int device = gpu.current_device();
  std::uint64_t id = gpu.context_id(device);
  if (id == 0) {
    gpu.set_device(device);
    id = gpu.context_id(device);
  }
  return {gpu, device, id};
}

std::vector<context> context::all_started(dma_backend& gpu) {
  std::vector<context> started;
  for (int device = 0; device < gpu.device_count(); ++device) {
    if (const std::uint64_t id = gpu.context_id(device); id != 0) {
      started.push_back({gpu, device, id});
    }
  }
  return started;
}

bool context::exists() const {
  require_not_forked();
  return id_ != 0 && gpu_->context_id(device_) == id_;
}

bool context::alive() const noexcept {
  return !cuda_unavailable() && id_ != 0 && gpu_->context_id(device_) == id_;
}

}  // namespace ferry::detail
