#pragma once

#include <chrono>
#include <cstddef>

namespace ferry::tools {

/// Halves `bytes` until work that takes `needed` for all of them fits `budget`, but not past a
/// sixteenth, below which the fixed costs would be most of a figure.
[[nodiscard]] constexpr std::size_t size_within(std::chrono::duration<double> budget,
                                                std::size_t bytes,
                                                std::chrono::duration<double> needed) noexcept {
  for (int halvings = 0; halvings < 4 && needed > budget; ++halvings) {
    bytes /= 2;
    needed /= 2;
  }
  return bytes;
}

}  // namespace ferry::tools
