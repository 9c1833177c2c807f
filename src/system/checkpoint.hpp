#pragma once

#include <chrono>
#include <functional>

namespace ferry::detail {

/// While it lives, long work on this thread calls `visit` about ten times a second. A `visit`
/// that throws stops the work as any failure does. Checkpoints nest.
class checkpoint {
 public:
  static constexpr std::chrono::milliseconds period{100};

  explicit checkpoint(std::function<void()> visit);
  checkpoint(const checkpoint&) = delete;
  checkpoint& operator=(const checkpoint&) = delete;
  ~checkpoint();

  /// Visits this thread's checkpoints that are due.
  static void poll();

  /// Hides this thread's checkpoints while it lives. A visit may call ferry, so work that holds
  /// one of its locks needs this.
  class held_off {
   public:
    held_off() noexcept;
    held_off(const held_off&) = delete;
    held_off& operator=(const held_off&) = delete;
    ~held_off();

   private:
    checkpoint* hidden_;
  };

 private:
  std::function<void()> visit_;
  checkpoint* outer_;
  /// Set by the first poll, so that short work never reads the clock.
  std::chrono::steady_clock::time_point due_;
};

}  // namespace ferry::detail
