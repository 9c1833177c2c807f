#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace ferry::tools {

// Kernels that stand for a user's own. They run only on a GPU.

void launch_add_on_one_thread(const float* a, const float* b, float* c, std::size_t count);

/// Steps each word `rounds` times through a linear congruential generator, to take a set time.
void launch_scramble(const std::uint32_t* in, std::uint32_t* out, std::size_t count,
                     unsigned rounds, cudaStream_t stream);

inline constexpr std::uint32_t scramble_factor = 1664525;
inline constexpr std::uint32_t scramble_increment = 1013904223;

}  // namespace ferry::tools
