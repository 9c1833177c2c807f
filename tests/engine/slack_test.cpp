#include "engine/slack.hpp"

#include "engine/staging.hpp"
#include "support/support.hpp"

#include <atomic>
#include <thread>

namespace ferry::test {
namespace {

using namespace std::chrono_literals;

class Slack : public testing::Test {
 protected:
  /// Runs a lap of 1 ms, with that many waits of 100 µs.
  bool spare_after_lap(int waits) {
    for (int turn = 0; turn < 10; ++turn) {
      meter.note(turn == 9 ? ++lap : lap, turn < waits, now += 100us);
    }
    return meter.has_time_to_spare();
  }

  std::size_t lap = 0;
  detail::slack_meter::clock::time_point now{1h};
  detail::slack_meter meter{{.share = 0.25, .laps = 2}, now};
};

TEST_F(Slack, TakesEnoughWaitingInLapsThatFollowEachOther) {
  EXPECT_FALSE(spare_after_lap(10));
  EXPECT_FALSE(spare_after_lap(2));
  EXPECT_FALSE(spare_after_lap(3));
  EXPECT_TRUE(spare_after_lap(3));
}

TEST_F(Slack, ATimeSliceLostToOtherWorkIsNoSlack) {
  for (int round = 0; round < 3; ++round) {
    meter.note(lap, true, now += 4ms);
    EXPECT_FALSE(spare_after_lap(1));
  }
}

/// An upload asks for cached stores only when it restreams.
class restream_detector final : public detail::host_end {
 public:
  explicit restream_detector(bool chooses) : chooses_(chooses) {}

  [[nodiscard]] bool chooses_stores() const noexcept override { return chooses_; }

  void move(detail::byte_range /*range*/, std::byte* /*wire*/, detail::stores kind) const override {
    if (kind == detail::stores::cached) {
      seen = true;
    }
  }

  mutable std::atomic<bool> seen = false;

 private:
  bool chooses_;
};

class slow_link final : public detail::device_end {
 public:
  [[nodiscard]] bool takes_any_wire() const noexcept override { return true; }

  void enqueue(detail::byte_range /*range*/, std::byte* /*wire*/,
               cudaStream_t stream) const override {
    on_stream(stream, [] { std::this_thread::sleep_for(1ms); });
  }
};

TEST(Restreaming, BeginsBehindASlowLinkOnlyWhereItChangesTheStores) {
  const small_engine shrunk;
  detail::current_tuning().slack_to_restream.share = 0;
  for (const bool chooses : {false, true}) {
    const restream_detector host(chooses);
    detail::stage(detail::direction::up, host, slow_link(), 2 * mib);
    EXPECT_EQ(host.seen, !chooses && detail::streams_stores());
  }
}

}  // namespace
}  // namespace ferry::test
