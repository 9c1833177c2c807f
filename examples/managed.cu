// One pointer serves the host and the GPU. The tests run this only with FERRY_TEST_MANAGED=1.
#include <ferry/ferry.hpp>

#include <iostream>
#include <numeric>

__global__ void increment(int* values) { ++values[blockIdx.x * blockDim.x + threadIdx.x]; }

int main() try {
  ferry::managed_array<int> values(1024);
  std::iota(values.begin(), values.end(), 0);

  const ferry::stream stream;
  ferry::prefetch(values, stream.device(), stream);
  increment<<<4, 256, 0, stream>>>(values.data());
  ferry::prefetch(values, ferry::cpu, stream);
  stream.synchronize();
  const bool right = values[1000] == 1001;
  std::cout << (right ? "right" : "wrong") << '\n';
  return right ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
