#pragma once

#include <chrono>

namespace ferry::tools {

/// Measures the wall-clock time since its construction.
class stopwatch {
 public:
  [[nodiscard]] std::chrono::duration<double> elapsed() const noexcept {
    return std::chrono::steady_clock::now() - start_;
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace ferry::tools
