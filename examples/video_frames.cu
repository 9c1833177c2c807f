// Overlaps the upload, kernel and download of video frames that live in ordinary vectors.
#include <ferry/ferry.hpp>

#include <iostream>
#include <vector>

constexpr std::size_t frame_bytes = std::size_t{3840} * 2160 * 3;

__global__ void invert(unsigned char* pixels, std::size_t count) {
  if (const std::size_t at = blockIdx.x * std::size_t{256} + threadIdx.x; at < count) {
    pixels[at] = 255 - pixels[at];
  }
}

int main() try {
  std::vector frames(24, std::vector<unsigned char>(frame_bytes, 55));
  struct in_flight {
    ferry::stream stream;
    ferry::device_array<unsigned char> gpu{frame_bytes};
    ferry::transfer up, down;
  };
  std::vector<in_flight> slots(3);
  for (std::size_t number = 0; number < frames.size(); ++number) {
    auto& [stream, gpu, up, down] = slots[number % slots.size()];
    down.wait();  // The frame that last used this slot is now back, and ready to show.
    up = ferry::copy_async(frames[number], gpu, stream);
    invert<<<(frame_bytes + 255) / 256, 256, 0, stream>>>(gpu.data(), frame_bytes);
    down = ferry::copy_async(gpu, frames[number], stream);
  }
  for (const in_flight& slot : slots) {
    slot.down.wait();
  }
  return frames.front().front() == 200 && frames.back().back() == 200 ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
