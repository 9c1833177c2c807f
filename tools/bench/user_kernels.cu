#include "backend/cuda/launch.cuh"
#include "bench/user_kernels.hpp"
#include "system/byte_size.hpp"

namespace ferry::tools {
namespace {

constexpr std::size_t threads = 256;

__global__ void add_on_one_thread(const float* a, const float* b, float* c, std::size_t count) {
  for (std::size_t at = 0; at < count; ++at) {
    c[at] = a[at] + b[at];
  }
}

// The factor is an argument so that the compiler cannot fold the rounds into one.
__global__ void scramble(const std::uint32_t* in, std::uint32_t* out, std::size_t count,
                         unsigned rounds, std::uint32_t factor) {
  if (const std::size_t at = blockIdx.x * threads + threadIdx.x; at < count) {
    std::uint32_t value = in[at];
    for (unsigned round = 0; round < rounds; ++round) {
      value = value * factor + scramble_increment;
    }
    out[at] = value;
  }
}

}  // namespace

void launch_add_on_one_thread(const float* a, const float* b, float* c, std::size_t count) {
  detail::launch(add_on_one_thread, 1, 1, 0, cudaStreamLegacy, a, b, c, count);
}

void launch_scramble(const std::uint32_t* in, std::uint32_t* out, std::size_t count,
                     unsigned rounds, cudaStream_t stream) {
  detail::launch(scramble, static_cast<unsigned>(detail::divide_up(count, threads)), threads, 0,
                 stream, in, out, count, rounds, scramble_factor);
}

}  // namespace ferry::tools
