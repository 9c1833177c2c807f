#pragma once

#include "bench/copy_cases.hpp"

namespace ferry::tools {

/// A stand-in for a user's kernel, which scrambles words and takes a chosen time.
class timed_kernel {
 public:
  /// Tunes it to take `seconds` for `bytes` of device memory, which it overwrites.
  timed_kernel(std::byte* on_gpu, std::size_t bytes, double seconds);

  void launch(const std::byte* in, std::byte* out, std::size_t bytes, cudaStream_t stream) const;

  /// Checks that `bytes` have been through the kernel once.
  [[nodiscard]] copy_pattern pattern(std::size_t bytes) const;

 private:
  unsigned rounds_ = 1;
};

}  // namespace ferry::tools
