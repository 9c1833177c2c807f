// A kernel works on mapped host memory in place, with no copy at all.
#include <ferry/ferry.hpp>

#include <iostream>
#include <numeric>

__global__ void halve(float* values) { values[blockIdx.x * blockDim.x + threadIdx.x] /= 2; }

int main() try {
  ferry::pinned_array<float> values(1024, ferry::pin_flags::mapped);
  std::iota(values.begin(), values.end(), 0.0F);

  const ferry::stream stream;
  halve<<<4, 256, 0, stream>>>(values.device_data());
  stream.synchronize();
  const bool right = values[1000] == 500;
  std::cout << (right ? "right" : "wrong") << '\n';
  return right ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
