#include "memory/fence.hpp"

#include "system/backoff.hpp"

#include <ferry/error.hpp>

#include <algorithm>

namespace ferry::detail {
namespace {

void wait_for_device(int device) {
  const device_scope scope(device);
  active_backend().synchronize_device();
}

}  // namespace

fence fence::after_all_work() {
  fence made;
  for (const context& home : context::all_started()) {
    point& at = made.points_.emplace_back(point{home, nullptr});
    ignore_errors([&] {
      const device_scope scope(home.device());
      auto event = std::make_unique<owned_event>();
      if (!any_capture_visible() && active_backend().record_device(event->get())) {
        at.recorded = std::move(event);
      }
    });
  }
  return made;
}

fence fence::after(cudaStream_t stream) {
  backend& gpu = active_backend();
  const device_scope scope(gpu.device_of(stream));
  fence made;
  point& at = made.points_.emplace_back(point{context::current(), nullptr});
  ignore_errors([&] {
    // An event recorded under capture could never be polled.
    if (!gpu.is_capturing(stream)) {
      at.recorded = record_event(stream);
    }
  });
  return made;
}

bool fence::can_poll() const noexcept {
  return std::ranges::all_of(points_, [](const point& at) { return at.recorded != nullptr; });
}

bool fence::passes_within(std::chrono::microseconds timeout) const {
  backoff wait;
  for (const point& at : points_) {
    if (!at.home.exists()) {
      continue;
    }
    while (at.recorded == nullptr || !active_backend().done(at.recorded->get())) {
      if (at.recorded == nullptr || wait.waited() >= timeout) {
        return false;
      }
      wait.pause();
    }
  }
  return true;
}

void fence::wait() const {
  for (const point& at : points_) {
    if (!at.home.exists()) {
      continue;
    }
    if (at.recorded != nullptr) {
      active_backend().synchronize(at.recorded->get());
    } else {
      wait_for_device(at.home.device());
    }
  }
}

void fence::make_wait(cudaStream_t stream) const {
  if (!can_poll()) {
    if (any_capture_visible()) {
      throw error("ferry: cannot wait for the GPU during a capture");
    }
    wait();
    return;
  }
  for (const point& at : points_) {
    active_backend().wait(stream, at.recorded->get());
  }
}

void wait_for_all_work() {
  for (const context& home : context::all_started()) {
    wait_for_device(home.device());
  }
}

}  // namespace ferry::detail
