#pragma once

#include <chrono>
#include <cstddef>

namespace ferry::tools {

/// Halves `bytes` until the work fits `budget`, given that the full size takes `needed`. It stops
/// at a sixteenth, below which fixed costs would dominate the measurement.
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
