// Streams a kernel over an ordinary vector, overlapping upload, compute and download.
#include <ferry/ferry.hpp>

#include <iostream>
#include <vector>

__global__ void square(const float* in, float* out, std::ptrdiff_t count) {
  if (const std::ptrdiff_t at = blockIdx.x * 256LL + threadIdx.x; at < count) {
    out[at] = in[at] * in[at];
  }
}

int main() try {
  std::vector<float> values(100'000'000, 3.0F);
  ferry::pipeline(ferry::inputs(values), ferry::outputs(values),
                  [](const ferry::chunk& part, auto in, auto out) {
                    square<<<(part.rows + 255) / 256, 256, 0, part.stream>>>(in.data(), out.data(),
                                                                             part.rows);
                  });
  std::cout << values.back() << '\n';
  return values.front() == 9 && values.back() == 9 ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
