#include "backend/context.hpp"
#include "support/support.hpp"

#include <ferry/array.hpp>
#include <ferry/copy.hpp>
#include <ferry/event.hpp>
#include <ferry/managed.hpp>
#include <ferry/pitched_array.hpp>

#include <numeric>

namespace ferry::test {
namespace {

template <class A>
concept indexable = requires(A& array) { array[0]; };
template <class A>
concept callable = requires(A& array) { array(0, 0); };

static_assert(indexable<host_array<int>> && indexable<pinned_array<int>> &&
              indexable<managed_array<int>>);
static_assert(!indexable<device_array<int>> && !indexable<view<int, 1, device_space>>);
static_assert(callable<host_array<int, 2>> && !callable<device_array<int, 2>> &&
              !callable<pitched_array<int, 2>>);
static_assert(std::ranges::contiguous_range<pinned_array<int>>);
static_assert(!std::ranges::range<device_array<int>> && !std::ranges::range<pitched_array<int, 2>>);
static_assert(!std::is_constructible_v<device_array<int>, int, int>, "a device is not a number");
static_assert(!std::is_constructible_v<device_array<int>, int, pin_flags>);

template <class Space>
class Array : public testing::Test {
 protected:
  void SetUp() override {
    if (std::same_as<Space, managed_space>) {
      REQUIRE_MANAGED();
    }
  }
};
using spaces = testing::Types<host_space, pinned_space, device_space, managed_space>;
TYPED_TEST_SUITE(Array, spaces);

TYPED_TEST(Array, HoldsItsElementsInItsKindOfMemory) {
  array<int, 2, TypeParam> matrix(3, std::size_t{5});
  EXPECT_EQ(matrix.size(), 15U);
  EXPECT_EQ(matrix.size_bytes(), 60U);
  EXPECT_EQ(matrix.extents(), dims<2>(3, 5));
  EXPECT_EQ(matrix.view().strides(), dims<2>(20, 4));
  EXPECT_EQ(detail::active_backend().locate(matrix.data()).kind, detail::kind_of<TypeParam>);
  const bytes contents = random_bytes(60);
  poke(matrix.data(), contents);
  EXPECT_TRUE(same(peek(matrix.data(), 60), contents));
}

TYPED_TEST(Array, MovesAndLeavesAnEmptyOneBehind) {
  static_assert(!std::is_copy_constructible_v<array<int, 1, TypeParam>>);
  static_assert(std::is_nothrow_move_constructible_v<array<int, 1, TypeParam>>);
  array<int, 1, TypeParam> first(10);
  const int* data = first.data();
  array<int, 1, TypeParam> second(4);
  second = std::move(first);
  EXPECT_EQ(second.data(), data);
  EXPECT_EQ(second.size(), 10U);
  EXPECT_TRUE(first.empty());  // NOLINT(bugprone-use-after-move)
  EXPECT_EQ(first.data(), nullptr);
}

TYPED_TEST(Array, RemembersItsDevice) {
  const device_id last(device_count() - 1);
  const stream there(last);
  const array<int, 1, TypeParam> named(10, last);
  EXPECT_EQ(named.device(), last);
  if (!std::same_as<TypeParam, host_space>) {
    const array<int, 1, TypeParam> by_stream(10, there);
    EXPECT_EQ(by_stream.device(), last);
  }
  EXPECT_EQ(current_device(), device_id(0));
}

TYPED_TEST(Array, MayBeEmptyOrAScalar) {
  const array<int, 3, TypeParam> none(3, 0, 5);
  EXPECT_TRUE(none.empty());
  EXPECT_EQ(none.extent(2), 5);
  EXPECT_EQ((array<int, 0, TypeParam>(dims<0>()).size()), 1U);
}

TYPED_TEST(Array, RefusesBadRequestsAndStillWorks) {
  using vector = array<double, 1, TypeParam>;
  EXPECT_TRUE(refuses([] { vector(-1); }, {"(-1)", "negative"}));
  EXPECT_TRUE(refuses([] { array<double, 2, TypeParam>(1LL << 40, 1LL << 40); },
                      {"overflows", "1099511627776"}));
  EXPECT_TRUE(refuses([] { vector(1, device_id(99)); }, {"device 99 does not exist"}));
  if (!std::same_as<TypeParam, managed_space> || simulator() != nullptr) {
    EXPECT_TRUE(refuses<out_of_memory>([] { vector(1LL << 55); }, {"256 PiB"}));
  }
  EXPECT_EQ(vector(8).size(), 8U);
}

TEST(PinnedArray, EveryFlagCopies) {
  const bytes contents = random_bytes(10000);
  for (const pin_flags flags :
       {pin_flags::portable, pin_flags::mapped, pin_flags::write_combined | pin_flags::portable}) {
    pinned_array<std::byte> pinned(contents.size(), flags);
    device_array<std::byte> gpu(contents.size());
    std::ranges::copy(contents, pinned.begin());
    copy(pinned, gpu);
    EXPECT_TRUE(same(peek(gpu.data(), gpu.size()), contents));
  }
}

TEST(PinnedArray, OnlyMappedMemoryHasADeviceAddress) {
  EXPECT_NE(pinned_array<int>(4, pin_flags::mapped).device_data(), nullptr);
  EXPECT_TRUE(refuses([] { static_cast<void>(pinned_array<int>(4).device_data()); },
                      {"pin_flags::mapped"}));
  EXPECT_TRUE(refuses([] { pinned_array<int>(4, pin_flags::read_only); }, {"registration"}));
}

TEST(PitchedArray, PadsEachRow) {
  using triple = std::array<char, 3>;
  const pitched_array<triple, 3> volume(2, 5, 200);
  EXPECT_EQ(volume.pitch(), 1024U);
  EXPECT_EQ(volume.view().strides(), dims<3>(5 * 1024, 1024, 3));
  EXPECT_EQ(volume.size(), 2000U);
}

TEST(ManagedArray, TakesHintsAndKeepsItsContents) {
  REQUIRE_MANAGED();
  managed_array<int> numbers(1000);
  std::iota(numbers.begin(), numbers.end(), 0);
  const stream queue;
  for (const advice hint : {advice::read_mostly, advice::preferred_location, advice::accessed_by}) {
    advise(numbers, hint);
    unadvise(numbers.view().reversed(0), hint);
  }
  prefetch(numbers, current_device(), queue);
  prefetch(numbers.view().slice(0, 10, 20), cpu, queue);
  queue.synchronize();
  EXPECT_EQ(std::accumulate(numbers.begin(), numbers.end(), 0), 499500);
  EXPECT_TRUE(refuses([&] { prefetch(numbers, device_id(99)); }, {"device 99"}));
  if (simulator() != nullptr) {
    simulator()->failures().inject("prefetch", cudaErrorUnknown);
    EXPECT_TRUE(refuses<cuda_error>([&] { prefetch(numbers, cpu); }, {"prefetch"}));
    simulator()->failures().inject("advise", cudaErrorUnknown);
    EXPECT_TRUE(refuses<cuda_error>([&] { advise(numbers, advice::read_mostly); }, {"advise"}));
  }
}

TEST(ManagedArray, HintsRefuseOtherMemory) {
  const std::vector<int> ordinary(10);
  EXPECT_TRUE(refuses([&] { prefetch(ordinary, cpu); }, {"not managed"}));
}

TEST(Stream, EventsOrderAndTimeWork) {
  const stream first;
  const stream second;
  event start;
  event end;
  EXPECT_TRUE(end.done());
  start.record(first);
  start.synchronize();
  gate held(first);
  later_on_stream(first);
  end.record(first);
  second.wait(end);
  EXPECT_FALSE(end.done());
  EXPECT_FALSE(second.done());
  held.open();
  second.synchronize();
  EXPECT_TRUE(end.done());
  EXPECT_GT(end.since(start).count(), 0.015);
}

TEST(Check, NamesTheErrorAndTheCaller) {
  check(cudaSuccess);
  const std::string line = "array_test.cpp:" + std::to_string(__LINE__ + 1);
  const auto fail = [] { check(cudaErrorInvalidValue); };
  EXPECT_TRUE(refuses<cuda_error>(fail, {"cudaErrorInvalidValue", line}));
  EXPECT_THROW(check(cudaErrorMemoryAllocation), out_of_memory);
  EXPECT_TRUE(refuses<no_device>([] { check(cudaErrorNoDevice); }, {"FERRY_BACKEND=host"}));
}

TEST(HostArray, IsOnTheCpuAndAnEmptyOneNowhere) {
  const host_array<int> first(3);
  EXPECT_EQ(host_array<int>(3, first.device()).device(), cpu);
  EXPECT_NE(device_array<int>().device(), cpu);
}

}  // namespace
}  // namespace ferry::test
