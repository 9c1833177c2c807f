#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <utility>

namespace ferry::detail {

/// The CPU has time to spare once it has waited more than `share` of each of `laps` in a row.
struct slack_limits {
  double share;
  int laps;
};

/// Adds up the time that a polling loop waits, lap by lap, so that one stall decides nothing.
class slack_meter {
 public:
  using clock = std::chrono::steady_clock;

  slack_meter(slack_limits enough, clock::time_point now)
      : enough_(enough), lap_began_(now), last_(now) {}

  /// Ends one turn of the loop.
  void note(std::size_t lap, bool waited, clock::time_point now) noexcept {
    const clock::duration turn = now - std::exchange(last_, now);
    if (waited) {
      waited_ += std::min(turn, longest_wait);
    }
    if (std::exchange(lap_, lap) != lap) {
      const bool slack = waited_ > (now - lap_began_) * enough_.share;
      slack_laps_ = slack ? slack_laps_ + 1 : 0;
      lap_began_ = now;
      waited_ = {};
    }
  }

  [[nodiscard]] bool has_time_to_spare() const noexcept { return slack_laps_ >= enough_.laps; }

 private:
  /// A longer turn gave its CPU to other work, which is the opposite of slack.
  static constexpr clock::duration longest_wait = std::chrono::microseconds(200);

  slack_limits enough_;
  clock::time_point lap_began_;
  clock::time_point last_;
  clock::duration waited_{};
  std::size_t lap_ = 0;
  int slack_laps_ = 0;
};

}  // namespace ferry::detail
