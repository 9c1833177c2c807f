#include "backend/context.hpp"

#include "system/process.hpp"

#include <ferry/device.hpp>
#include <ferry/error.hpp>

#include <fmt/format.h>

namespace ferry {
namespace detail {

void require_device(int device) {
  const int count = active_backend().device_count();
  if (device < 0 || device >= count) {
    throw invalid_argument(fmt::format(
        "ferry: device {} does not exist; this process sees {}, numbered from 0", device, count));
  }
}

device_scope::device_scope(int device) {
  require_device(device);
  backend& gpu = active_backend();
  if (const int before = gpu.current_device(); before != device) {
    gpu.set_device(device);
    restore_ = before;
  }
}

device_scope::~device_scope() {
  if (restore_ >= 0) {
    attempt_twice([this] { active_backend().set_device(restore_); });
  }
}

context context::current() {
  backend& gpu = active_backend();
  const int device = gpu.current_device();
  std::uint64_t id = gpu.context_id(device);
  if (id == 0) {
    gpu.set_device(device);
    id = gpu.context_id(device);
  }
  return {device, id};
}

std::vector<context> context::all_started() {
  backend& gpu = active_backend();
  std::vector<context> started;
  for (int device = 0; device < gpu.device_count(); ++device) {
    if (const std::uint64_t id = gpu.context_id(device); id != 0) {
      started.push_back({device, id});
    }
  }
  return started;
}

bool context::exists() const { return id_ != 0 && active_backend().context_id(device_) == id_; }

bool context::alive() const noexcept { return !past_cleanup() && exists(); }

}  // namespace detail

int device_count() {
  try {
    return detail::active_backend().device_count();
  } catch (const no_device&) {
    return 0;
  }
}

device_id current_device() { return device_id(detail::active_backend().current_device()); }

}  // namespace ferry
