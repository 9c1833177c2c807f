#include "memory/device_pool.hpp"

#include "memory/fence.hpp"
#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>

namespace ferry::detail {

void with_room_for(std::size_t bytes, const std::function<void()>& allocate) {
  backend& gpu = active_backend();
  for (bool trimmed = false;; trimmed = true) {
    try {
      allocate();
      return;
    } catch (const out_of_memory&) {
      const int device = gpu.current_device();
      const std::size_t total = gpu.properties(device).memory_bytes;
      if (trimmed || bytes > total) {
        throw out_of_memory(fmt::format(
            "ferry: device {} cannot allocate {} ({} bytes): {} of its {} are free; free some, "
            "or work in smaller pieces",
            device, format_byte_size(bytes), bytes, format_byte_size(gpu.free_device_bytes()),
            format_byte_size(total)));
      }
      // The pool gives up only those blocks whose release the host has seen end.
      gpu.synchronize_device();
      gpu.trim_ordered_pool(device, 0);
    }
  }
}

void* allocate_on_gpu(memory_kind kind, std::size_t bytes, cudaStream_t stream) {
  backend& gpu = active_backend();
  void* data = nullptr;
  with_room_for(bytes, [&] {
    data = stream != nullptr ? gpu.allocate_ordered(bytes, stream)
                             : gpu.allocate(kind, bytes, pin_flags::none);
  });
  return data;
}

void release_to_pool(void* data, std::size_t bytes, cudaStream_t stream, may_stall stall) {
  backend& gpu = active_backend();
  const int device = gpu.current_device();
  pool_usage before;
  attempt([&] { before = gpu.ordered_pool_usage(device); });
  gpu.release_ordered(data, stream);
  const std::size_t in_use = before.in_use - std::min(before.in_use, bytes);
  if (before.reserved <= in_use + pool_retention) {
    return;
  }
  // CUDA applies the pool's bound only when the host waits for something, which it may never do.
  attempt([&] {
    const fence released = fence::after(stream);
    if (released.can_poll() &&
        (stall == may_stall::yes || released.passes_within(idle_fence_latency))) {
      released.wait();
      gpu.trim_ordered_pool(device, gpu.ordered_pool_usage(device).in_use + pool_retention);
    }
  });
}

}  // namespace ferry::detail
