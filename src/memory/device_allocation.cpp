#include "memory/device_allocation.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

namespace ferry::detail {

void with_room_for(std::size_t bytes, const std::function<void()>& allocate, backend& gpu) {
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

void* allocate_on_gpu(memory_kind kind, std::size_t bytes, cudaStream_t stream, backend& gpu) {
  void* data = nullptr;
  with_room_for(
      bytes,
      [&] {
        data = stream != nullptr ? gpu.allocate_ordered(bytes, stream)
                                 : gpu.allocate(kind, bytes, pin_flags::none);
      },
      gpu);
  return data;
}

}  // namespace ferry::detail
