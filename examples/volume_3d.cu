// Uploads the inside of a volume, squares it on the GPU, and puts it back.
#include <ferry/ferry.hpp>

#include <algorithm>
#include <iostream>

__global__ void square(ferry::view<float, 3> volume) {
  float& voxel = volume(blockIdx.y, blockIdx.x, threadIdx.x);
  voxel *= voxel;
}

int main() try {
  ferry::host_array<float, 3> volume(34, 66, 130);
  ferry::fill(volume, 3.0F);
  const auto inside = volume.view().block({1, 1, 1}, {32, 64, 128});

  ferry::pitched_array<float, 3> gpu(inside.extents());
  ferry::copy(inside, gpu);
  square<<<dim3(64, 32), 128>>>(gpu.view());
  ferry::copy(gpu, inside);
  const bool right = std::ranges::count(volume, 9.0F) == 32 * 64 * 128 && volume(0, 0, 0) == 3;
  std::cout << (right ? "right" : "wrong") << '\n';
  return right ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
