#pragma once

#include <cfenv>

namespace ferry::detail {

/// Gives this thread IEEE's default arithmetic while it lives: rounding to nearest, subnormal
/// numbers and no traps. Programs change these for their own threads, and workers inherit them.
class default_float_mode {
 public:
  default_float_mode() noexcept {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  default_float_mode(const default_float_mode&) = delete;
  default_float_mode& operator=(const default_float_mode&) = delete;
  ~default_float_mode() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

}  // namespace ferry::detail
