#pragma once

#include "plan/tuning.hpp"

#include <atomic>

namespace ferry::detail {

/// Gives every call that starts while it lives other sizes than the default ones. Tests use it to
/// reach each path with little data, and `ferry bench` to limit the threads.
class scoped_tuning {
 public:
  explicit scoped_tuning(const tuning& limits)
      : limits_(limits), outer_(innermost.exchange(this)) {}
  scoped_tuning(const scoped_tuning&) = delete;
  scoped_tuning& operator=(const scoped_tuning&) = delete;
  ~scoped_tuning() { innermost = outer_; }

  /// A public call reads this once, and passes it on to all that it uses.
  friend const tuning& active_tuning() noexcept;

 private:
  static inline std::atomic<const scoped_tuning*> innermost = nullptr;

  tuning limits_;
  const scoped_tuning* outer_;
};

[[nodiscard]] inline const tuning& active_tuning() noexcept {
  static const tuning defaults;
  const scoped_tuning* scope = scoped_tuning::innermost;
  return scope == nullptr ? defaults : scope->limits_;
}

}  // namespace ferry::detail
