// Rotates an image about its centre, reading a filtered texture and writing a surface.
#include <ferry/ferry.hpp>

#include <cmath>
#include <iostream>
#include <numbers>
#include <numeric>

constexpr int side = 256;

__global__ void rotate(ferry::texture_view<float, 2> in, ferry::surface_view<float, 2> out,
                       float angle) {
  const int x = threadIdx.x;
  const int y = blockIdx.x;
  const float u = (static_cast<float>(x) + 0.5F) / side - 0.5F;
  const float v = (static_cast<float>(y) + 0.5F) / side - 0.5F;
  out.write(in(u * cosf(angle) - v * sinf(angle) + 0.5F, u * sinf(angle) + v * cosf(angle) + 0.5F),
            x, y);
}

int main() try {
  ferry::host_array<float, 2> image(side, side);
  std::iota(image.begin(), image.end(), 0.0F);

  ferry::cuda_array<float, 2> before(side, side);
  ferry::cuda_array<float, 2> after(side, side);
  ferry::copy(image, before);
  const ferry::texture in(before, {.filter = ferry::filter_mode::linear,
                                   .address = ferry::address_mode::border,
                                   .normalized_coordinates = true});
  const ferry::surface out(after);
  rotate<<<side, side>>>(in.view(), out.view(), std::numbers::pi_v<float> / 2);

  ferry::host_array<float, 2> rotated(side, side);
  ferry::copy(after, rotated);
  const bool right = std::abs(rotated(10, 20) - image(20, side - 1 - 10)) < 2;
  std::cout << (right ? "right" : "wrong") << '\n';
  return right ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
