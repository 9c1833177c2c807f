#pragma once

#include <chrono>
#include <functional>

namespace ferry::detail {

/// While it lives, long work on this thread calls `visit` about ten times a second. A `visit`
/// that throws stops the work as any failure does. Hooks nest.
class progress_hook {
 public:
  static constexpr std::chrono::milliseconds period{100};

  explicit progress_hook(std::function<void()> visit);
  progress_hook(const progress_hook&) = delete;
  progress_hook& operator=(const progress_hook&) = delete;
  ~progress_hook();

  /// Visits this thread's hooks that are due.
  static void poll();

  /// Hides this thread's hooks while it lives. A visit may call ferry, so work that holds
  /// one of its locks needs this.
  class suspended {
   public:
    suspended() noexcept;
    suspended(const suspended&) = delete;
    suspended& operator=(const suspended&) = delete;
    ~suspended();

   private:
    progress_hook* hidden_;
  };

 private:
  std::function<void()> visit_;
  progress_hook* outer_;
  /// Set by the first poll, so that short work never reads the clock.
  std::chrono::steady_clock::time_point due_;
};

}  // namespace ferry::detail
