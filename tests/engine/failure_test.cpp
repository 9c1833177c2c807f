#include "support/support.hpp"

#include <ferry/array.hpp>
#include <ferry/copy.hpp>
#include <ferry/event.hpp>
#include <ferry/pool.hpp>

namespace ferry::test {
namespace {

class Failure : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_SIMULATOR(); }

  /// Fails the first call of `action`, then the second, and so on until it makes no more.
  static void fail_each_call(cudaError_t status, const std::function<void()>& action,
                             const std::function<void(bool threw)>& afterwards) {
    for (int skip = 0;; skip += 1 + skip / 30) {
      simulator()->failures().inject("", status, skip);
      bool threw = false;
      try {
        action();
      } catch (const error&) {
        threw = true;
      }
      const bool unspent = simulator()->failures().clear();
      afterwards(threw);
      if (unspent) {
        trim();
        EXPECT_GT(skip, 0);
        return;
      }
    }
  }
};

TEST_F(Failure, OfAnyCallInACopyLeavesTheSourceWholeAndFerryWorking) {
  const small_engine shrunk;
  const stream queue;
  const bytes contents = random_bytes(100000);
  const bytes reversed(contents.rbegin(), contents.rend());
  const std::vector<std::pair<location, location>> routes{
      {{memory_kind::pageable}, {memory_kind::device}},
      {{memory_kind::device}, {memory_kind::pageable}},
      {{memory_kind::device}, {memory_kind::device, 1}},
      {{memory_kind::device, 1}, {memory_kind::device, 1}}};
  for (const auto& [from, to] : routes) {
    const block src(from, contents);
    const block dst(to, bytes(contents.size()));
    const auto action = [&] {
      copy_async(as_view(src.span()).reversed(0), dst.span(), queue).wait();
    };
    fail_each_call(cudaErrorUnknown, action, [&](bool threw) {
      // Nothing may still be writing, which the thread sanitizer would see here.
      ASSERT_TRUE(threw || same(dst.contents(), reversed));
      poke(dst.data(), contents);
      ASSERT_TRUE(same(src.contents(), contents));
    });
    action();
    EXPECT_TRUE(same(dst.contents(), reversed));
  }
}

TEST_F(Failure, OfAnyCallInAnAllocationLosesNoBudget) {
  fail_each_call(
      cudaErrorMemoryAllocation, [] { const pinned_array<char> held(mib, pin_flags::mapped); },
      [](bool /*threw*/) {
        trim();
        EXPECT_EQ(stats().pinned_in_use, 0U);
      });
}

TEST_F(Failure, ToPinTheRingFallsBackToTheDriver) {
  for (const cudaError_t status : {cudaErrorMemoryAllocation, cudaErrorOperatingSystem}) {
    trim();
    const bytes contents = random_bytes(5 * mib, status);
    device_array<std::byte> gpu(contents.size());
    simulator()->failures().inject("register_host", status);
    copy(contents, gpu);
    EXPECT_FALSE(simulator()->failures().clear());
    EXPECT_TRUE(same(peek(gpu.data(), gpu.size()), contents));
    copy(contents, gpu);
    EXPECT_EQ(stats().pinned_staging, 0U) << "it tried again at once";
    trim();
    copy(contents, gpu);
    EXPECT_GT(stats().pinned_staging, 0U);
  }
}

TEST_F(Failure, OfAKernelIsReportedAndNotWaitedOn) {
  const stream queue;
  const bytes contents = random_bytes(5 * mib);
  device_array<std::byte> gpu(contents.size());
  later_on_stream(queue, [] { check(cudaErrorIllegalAddress); });
  EXPECT_TRUE(
      refuses<cuda_error>([&] { ferry::copy(contents, gpu, queue); }, {"cudaErrorIllegalAddress"}));
  simulator()->failures().clear();
}

TEST(Reset, EndsWhatTheDeviceHeldAndFerryStartsAfresh) {
  const bytes contents = random_bytes(5 * mib);
  const auto round_trips = [&] {
    const stream queue;
    device_array<std::byte> gpu(contents.size(), queue);
    pinned_array<std::byte> back(contents.size());
    ferry::copy(contents, gpu.view().reversed(0), queue);
    ferry::copy(gpu.view().reversed(0), back, queue);
    return same(back, contents);
  };
  EXPECT_TRUE(round_trips());
  auto survivors =
      std::make_tuple(stream(), event(), device_array<std::byte>(5 * mib), pinned_array<int>(10));
  const bytes sent = random_bytes(5 * mib);
  bytes back(sent.size());
  const transfer up = copy_async(sent, std::get<2>(survivors));
  const transfer down = copy_async(std::get<2>(survivors), back);
  simulator() != nullptr ? simulator()->reset_device() : check(cudaDeviceReset());
  // A driver may finish the work in flight, or drop it.
  EXPECT_TRUE(refuses<error>([&] { down.wait(); }, {"reset"}) || same(back, sent));
  const block reborn({memory_kind::device}, contents);
  static_cast<void>(decltype(survivors)(std::move(survivors)));
  EXPECT_TRUE(round_trips());
  EXPECT_TRUE(same(reborn.contents(), contents));
}

TEST(HostBackend, HidesDeviceMemoryFromTheCpu) {
  REQUIRE_SIMULATOR();
  const device_array<char> gpu(100);
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(write(ends[1], gpu.data(), 1), -1);
  EXPECT_EQ(errno, EFAULT);
  close(ends[0]);
  close(ends[1]);
}

TEST(HostBackend, FaultsWhenAKernelTouchesPageableMemory) {
  REQUIRE_SIMULATOR();
  bytes ordinary(8);
  device_array<std::byte> gpu(8);
  simulator()->copy_strided({ordinary.data(), gpu.data(), 8}, cudaStreamLegacy);
  EXPECT_THROW(simulator()->synchronize_device(), cuda_error);
  simulator()->failures().clear();
}

}  // namespace
}  // namespace ferry::test
