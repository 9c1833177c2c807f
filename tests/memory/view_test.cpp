#include "support/support.hpp"

#include <ferry/as_view.hpp>
#include <ferry/copy.hpp>
#include <ferry/mdspan.hpp>

#include <numeric>

namespace elsewhere {

struct image {
  std::vector<short> pixels = std::vector<short>(8);
};

// Two rows of three, with a pitch of four.
ferry::view<short, 2> as_view(image& held) { return {held.pixels.data(), {2, 3}, {8, 2}}; }

}  // namespace elsewhere

namespace ferry::test {
namespace {

static_assert(std::is_convertible_v<view<int, 2, device_space>, view<const int, 2>>);
static_assert(!std::is_convertible_v<view<int, 2>, view<int, 2, device_space>>);
static_assert(!std::is_constructible_v<view<int, 2, host_space>, view<int, 2, device_space>>);
static_assert(!std::is_constructible_v<view<int, 2>, view<const int, 2>>);

template <class Src, class Dst>
concept copyable = requires(Src& src, Dst& dst) { copy(src, dst); };
static_assert(copyable<const std::vector<int>, std::span<int>>);
static_assert(!copyable<std::vector<int>, const std::vector<int>>);
static_assert(!copyable<std::vector<int>, std::vector<float>>);
static_assert(!copyable<std::vector<bool>, std::vector<bool>>);

class View : public testing::Test {
 protected:
  View() { std::iota(numbers.begin(), numbers.end(), 0); }

  template <class V>
  static std::vector<int> listed(const V& matrix) {
    std::vector<int> values;
    for (std::ptrdiff_t row = 0; row < matrix.extent(0); ++row) {
      for (std::ptrdiff_t column = 0; column < matrix.extent(1); ++column) {
        values.push_back(matrix(row, column));
      }
    }
    return values;
  }

  std::array<int, 12> numbers{};
  view<int, 2> matrix{numbers.data(), {3, 4}};
};

TEST_F(View, SlicesAsNumPyDoes) {
  EXPECT_EQ(listed(matrix.slice(1, 1, 4, 2)), (std::vector{1, 3, 5, 7, 9, 11}));
  EXPECT_EQ(listed(matrix.block({1, 2}, {2, 2})), (std::vector{6, 7, 10, 11}));
  EXPECT_EQ(listed(matrix.reversed(0).slice(1, 0, 1)), (std::vector{8, 4, 0}));
  EXPECT_EQ(listed(matrix.transposed().slice(0, 0, 2)), (std::vector{0, 4, 8, 1, 5, 9}));
  EXPECT_EQ(matrix.select(1, 2)[1], 6);
  EXPECT_EQ(matrix.select(0, 2).select(0, 3)(), 11);
  EXPECT_TRUE(matrix.slice(0, 3, 3).empty());
  const view<int, 3> volume(numbers.data(), {2, 2, 3});
  EXPECT_EQ(listed(volume.permuted({2, 0, 1}).select(0, 1)), (std::vector{1, 4, 7, 10}));
}

TEST_F(View, RefusesSlicesOutsideIt) {
  EXPECT_TRUE(refuses([&] { static_cast<void>(matrix.slice(1, 0, 5)); }, {"end is 5", "0 to 4"}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(matrix.slice(2, 0, 1)); }, {"axis is 2"}));
  EXPECT_TRUE(
      refuses([&] { static_cast<void>(matrix.slice(0, 0, 1, 0)); }, {"step is 0", "at least 1"}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(matrix.block({2, 0}, {2, 1})); }, {"extent is 2"}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(matrix.select(0, 3)); }, {"index is 3"}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(matrix.permuted({1, 1})); }, {"is named"}));
}

TEST_F(View, ConvertsToAndFromMdspan) {
  const auto span = to_mdspan(matrix.transposed().slice(0, 1, 3));
  EXPECT_EQ(span(1, 2), 10);
  const view<const int, 2> back = span;
  EXPECT_EQ(listed(back), (std::vector{1, 5, 9, 2, 6, 10}));
  EXPECT_EQ(as_view(cuda::std::mdspan(numbers.data(), 2, 6))(1, 0), 6);
  EXPECT_TRUE(
      refuses([&] { static_cast<void>(to_mdspan(matrix.reversed(1))); }, {"mdspan", "sign"}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(to_mdspan(view<int, 1>(numbers.data(), {2}, {6}))); },
                      {"mdspan", "modulo"}));
}

TEST(AsView, TakesCArraysAndUsersContainers) {
  const short plain[2][3] = {{1, 2, 3}, {4, 5, 6}};
  elsewhere::image picture;
  copy(plain, picture);
  EXPECT_EQ(picture.pixels, (std::vector<short>{1, 2, 3, 0, 4, 5, 6, 0}));
}

}  // namespace
}  // namespace ferry::test
