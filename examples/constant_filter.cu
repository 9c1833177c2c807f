// Smooths a signal with a filter held in constant memory.
#include <ferry/ferry.hpp>

#include <array>
#include <iostream>
#include <vector>

constexpr int tap_count = 3;
__constant__ float taps[tap_count];

__global__ void smooth(const float* in, float* out) {
  float sum = 0;
  for (int tap = 0; tap < tap_count; ++tap) {
    sum += taps[tap] * in[threadIdx.x + tap];
  }
  out[threadIdx.x] = sum;
}

int main() try {
  ferry::copy(std::array{0.25F, 0.5F, 0.25F}, ferry::symbol(taps));

  const std::vector<float> spike{0, 0, 8, 0, 0};
  std::vector<float> smoothed(3);
  ferry::device_array<float> in(spike.size());
  ferry::device_array<float> out(smoothed.size());
  ferry::copy(spike, in);
  smooth<<<1, 3>>>(in.data(), out.data());
  ferry::copy(out, smoothed);
  const bool right = smoothed == std::vector<float>{2, 4, 2};
  std::cout << (right ? "right" : "wrong") << '\n';
  return right ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
