#pragma once

#include <chrono>
#include <thread>

namespace ferry::detail {

/// Paces a polling loop: it spins at first, then yields, and sleeps once the wait grows long.
class backoff {
 public:
  using clock = std::chrono::steady_clock;

  void pause() {
    using namespace std::chrono_literals;
    if (!waiting_) {
      waiting_ = true;
      since_ = clock::now();
    }
    const clock::duration so_far = waited();
    if (so_far < 20us) {
      for (int turn = 0; turn < 4; ++turn) {
        relax();
      }
    } else if (so_far < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
  }

  /// Call after progress.
  void reset() noexcept { waiting_ = false; }

  [[nodiscard]] clock::duration waited() const {
    return waiting_ ? clock::now() - since_ : clock::duration::zero();
  }

 private:
  static void relax() noexcept {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool waiting_ = false;
  clock::time_point since_;
};

}  // namespace ferry::detail
