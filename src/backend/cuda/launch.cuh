#pragma once

#include "backend/cuda/call.hpp"

#include <cuda_runtime.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace ferry::detail {

/// Launches by return code, so that no one else's pending error is taken for this launch's.
template <class... Params>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, std::size_t shared_bytes,
            cudaStream_t stream, const std::type_identity_t<Params>&... params) {
  std::array<void*, sizeof...(Params)> addresses{
      static_cast<void*>(const_cast<Params*>(&params))...};
  // The first launch loads the kernel, which allocates.
  const relaxed_capture relaxed;
  require(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, addresses.data(),
                           shared_bytes, stream),
          "cudaLaunchKernel");
}

inline constexpr std::ptrdiff_t widest_word = 16;

/// The widest word that divides every number or-ed into `bits`.
__host__ __device__ inline unsigned word_bytes_for(std::uint64_t bits) {
  const unsigned low = static_cast<unsigned>(bits) | unsigned{widest_word};
  return low & (0U - low);
}

/// Calls `use(Word{})` with the type of `bytes`.
template <class Use>
void with_word(unsigned bytes, Use&& use) {
  switch (bytes) {
    case 16: use(uint4{}); break;
    case 8: use(uint2{}); break;
    case 4: use(std::uint32_t{}); break;
    case 2: use(std::uint16_t{}); break;
    default: use(std::uint8_t{}); break;
  }
}

}  // namespace ferry::detail
