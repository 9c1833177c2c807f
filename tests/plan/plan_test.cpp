#include "plan/clashes.hpp"
#include "plan/dealing.hpp"
#include "plan/overlap.hpp"
#include "plan/route.hpp"
#include "support/support.hpp"
#include "system/checkpoint.hpp"

#include <algorithm>
#include <ranges>
#include <set>

namespace ferry::test {
namespace {

using namespace detail;
using byte_pairs = std::vector<std::pair<std::ptrdiff_t, std::ptrdiff_t>>;

shape random_shape(std::mt19937_64& random) {
  shape form{.run = between(random, 1, 4)};
  for (std::ptrdiff_t rank = between(random, 0, 3); rank > 0; --rank) {
    form.push({between(random, 1, 4), between(random, -12, 12), between(random, -24, 24)});
  }
  return form;
}

shape rows_of(std::ptrdiff_t run, axis along) {
  shape form{.run = run};
  form.push(along);
  return form;
}

/// Every byte's source and destination, counted out like an odometer.
byte_pairs bytes_moved(const box& part) {
  byte_pairs moved;
  for (std::ptrdiff_t index = 0; index < part.form.bytes(); ++index) {
    std::ptrdiff_t rest = index / part.form.run;
    auto& [src, dst] = moved.emplace_back(part.src_offset + index % part.form.run,
                                          part.dst_offset + index % part.form.run);
    for (const axis& each : std::views::reverse(part.form.axes())) {
      src += rest % each.extent * each.src_stride;
      dst += rest % each.extent * each.dst_stride;
      rest /= each.extent;
    }
  }
  return moved;
}

TEST(Shape, SimplifyingMovesTheSameBytes) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const shape form = random_shape(random);
    byte_pairs expected = bytes_moved({.form = form});
    ASSERT_EQ(bytes_moved({.form = merged(form)}), expected);
    byte_pairs ordered = bytes_moved(ordered_by(form, trial % 2 == 0 ? side::src : side::dst));
    std::ranges::sort(ordered);
    std::ranges::sort(expected);
    ASSERT_EQ(ordered, expected);
  }
}

TEST(Shape, MatchingTransposesAndReversalsBecomeOneRun) {
  shape form = rows_of(4, {3, -4, -4});
  form.push({1, 999, 7});
  form.push({5, 12, 12});
  const box ordered = ordered_by(form, side::dst);
  EXPECT_EQ(ordered.form.rank, 0);
  EXPECT_EQ(ordered.form.run, 60);
  EXPECT_EQ(ordered.src_offset, -8);
}

TEST(Shape, BoxesCoverARangeInOrder) {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const shape form = random_shape(random);
    const std::ptrdiff_t first = between(random, 0, form.bytes());
    const std::ptrdiff_t count = between(random, 0, form.bytes() - first);
    byte_pairs covered;
    int boxes = 0;
    for_each_box(form, {first, count}, [&](const box& part) {
      std::ranges::copy(bytes_moved(part), std::back_inserter(covered));
      ++boxes;
    });
    const byte_pairs all = bytes_moved({.form = form});
    ASSERT_EQ(covered, byte_pairs(all.begin() + first, all.begin() + first + count));
    ASSERT_LE(boxes, 2 * form.rank + 1);
  }
}

TEST(Overlap, MatchesBruteForce) {
  std::mt19937_64 random(3);
  bytes memory(4096);
  for (int trial = 0; trial < 5000; ++trial) {
    const box part{between(random, 2000, 2040), between(random, 2000, 2040), random_shape(random)};
    std::set<std::ptrdiff_t> read;
    std::set<std::ptrdiff_t> written;
    for (const auto& [src, dst] : bytes_moved(part)) {
      read.insert(src);
      written.insert(dst);
    }
    const auto verdict = [](bool shared) { return shared ? overlap::yes : overlap::no; };
    const piece both = piece_of(memory.data(), memory.data(), part);
    ASSERT_EQ(find_self_overlap(part.form), verdict(std::ssize(written) < part.form.bytes()));
    ASSERT_EQ(find_overlap({&both, side::src}, {&both, side::dst}),
              verdict(std::ranges::any_of(
                  read, [&](std::ptrdiff_t at) { return written.contains(at); })));
  }
}

TEST(Overlap, DecidesHugeInterleavedSlices) {
  bytes memory(64);
  // x[0::4] against x[1::6], as floats.
  const shape form = rows_of(4, {std::ptrdiff_t{1} << 32, 16, 24});
  const piece both{memory.data(), memory.data() + 4, form.bytes(), &form};
  EXPECT_EQ(find_overlap({&both, side::src}, {&both, side::dst}), overlap::no);
}

TEST(Clashes, DealingAndSortingMatchEveryPair) {
  std::mt19937_64 random(1);
  int cleared = 0;
  for (int turn = 0; turn < 2000; ++turn) {
    const std::ptrdiff_t least = one_of(random, std::array{1, 3, 64, 32768, 70001});
    const std::ptrdiff_t most = turn % 2 == 0 ? least : 3 * least;
    std::vector<interval> all(static_cast<std::size_t>(between(random, 2, 8)));
    interval_census census{all.size(), {}, UINTPTR_MAX, 0};
    std::uintptr_t reached = 1'000'000;
    for (interval& each : all) {
      const auto length = static_cast<std::uintptr_t>(between(random, least, most));
      const auto gap = one_of(random, std::array<std::ptrdiff_t, 5>{-1, 0, 0, 1, least});
      each.begin = reached + static_cast<std::uintptr_t>(gap);
      each.end = reached = each.begin + length;
      census.hull.include(each);
      census.shortest = std::min(census.shortest, length);
      census.longest = std::max(census.longest, length);
    }
    std::ranges::shuffle(all, random);
    const bool apart = std::ranges::all_of(all, [&](interval each) {
      return std::ranges::count_if(all, [&](interval other) { return each.meets(other); }) == 1;
    });
    ASSERT_EQ(apart_when_dealt(census, [&](auto visit) { std::ranges::for_each(all, visit); }),
              apart)
        << "turn " << turn;
    ASSERT_EQ(apart_when_sorted(all), apart) << "turn " << turn;
    cleared += apart ? 1 : 0;
  }
  EXPECT_GT(cleared, 500);
  EXPECT_LT(cleared, 1500);
}

TEST(Clashes, BatchesMatchBruteForce) {
  std::mt19937_64 random(4);
  bytes memory(1024);
  for (int trial = 0; trial < 3000; ++trial) {
    copy_list list;
    std::set<std::ptrdiff_t> read;
    std::set<std::ptrdiff_t> written;
    bool clash = false;
    const std::ptrdiff_t grid = trial % 3 == 0 ? 8 : 1;
    const std::ptrdiff_t sources = trial % 2 == 0 ? 512 : 0;
    for (std::ptrdiff_t count = between(random, 2, 5); count > 0; --count) {
      const std::ptrdiff_t run = between(random, 1, 3) * grid;
      const box part{
          sources + between(random, 0, 200 / grid) * grid, between(random, 0, 200 / grid) * grid,
          trial % 5 == 0 ? rows_of(1, {between(random, 2, 24), 7, 5}) : shape{.run = run}};
      list.add(memory.data(), memory.data(), part);
      for (const auto& [src, dst] : bytes_moved(part)) {
        read.insert(src);
        clash = !written.insert(dst).second || clash;
      }
    }
    clash =
        clash || std::ranges::any_of(read, [&](std::ptrdiff_t at) { return written.contains(at); });
    ASSERT_EQ(static_cast<bool>(refuses([&] { require_no_clash(list); }, {"overlap"})), clash)
        << trial;
  }
}

TEST(Clashes, ManyInterleavedSlicesMatchBruteForce) {
  std::mt19937_64 random(5);
  bytes memory(64 * kib);
  int clashes = 0;
  for (int trial = 0; trial < 600; ++trial) {
    // Columns of a matrix, which start in any row and may run past a row's end.
    const std::ptrdiff_t row = between(random, 60, 400);
    copy_list list;
    std::set<std::ptrdiff_t> read;
    std::set<std::ptrdiff_t> written;
    bool clash = false;
    for (std::ptrdiff_t count = between(random, 5, 14); count > 0; --count) {
      const auto step = [&] { return row * one_of(random, std::array{1, 1, 2, 3, -2}); };
      box part{between(random, 40 * row, 44 * row), between(random, 40 * row, 44 * row),
               rows_of(between(random, 1, 3), {between(random, 2, 16), step(), step()})};
      if (trial % 3 == 0) {
        part.form.push({2, 7, 7});
      }
      list.add(memory.data(), memory.data(), part);
      for (const auto& [src, dst] : bytes_moved(part)) {
        read.insert(src);
        clash = !written.insert(dst).second || clash;
      }
    }
    clash =
        clash || std::ranges::any_of(read, [&](std::ptrdiff_t at) { return written.contains(at); });
    ASSERT_EQ(static_cast<bool>(refuses([&] { require_no_clash(list); }, {"overlap"})), clash)
        << trial;
    clashes += clash ? 1 : 0;
  }
  EXPECT_GT(clashes, 100);
  EXPECT_LT(clashes, 500);
}

/// The slices `cache[:, i]` of a cache with 32 layers, from another such cache.
copy_list cache_blocks(std::byte* memory, std::ptrdiff_t blocks) {
  const std::ptrdiff_t layer = blocks * 4;
  copy_list list;
  for (std::ptrdiff_t index = 0; index < blocks; ++index) {
    list.add(memory + 32 * layer, memory, {4 * index, 4 * index, rows_of(4, {32, layer, layer})});
  }
  return list;
}

// Compared in pairs, these would take hours.
TEST(Clashes, AreFoundAmongEightyThousandInterleavedSlices) {
  constexpr std::ptrdiff_t blocks = 80'000;
  bytes memory(64 * blocks * 4);
  copy_list list = cache_blocks(memory.data(), blocks);
  EXPECT_NO_THROW(require_no_clash(list));
  const bytes other(1);
  list.add({other.data(), &memory[17 * blocks * 4 + 12345], 1});
  EXPECT_TRUE(refuses([&] { require_no_clash(list); }, {"two destinations overlap"}));
}

TEST(Clashes, TheSearchCanBeCancelled) {
  bytes memory(64 * 1000 * 4);
  const copy_list list = cache_blocks(memory.data(), 1000);
  const checkpoint interrupt([] { throw error("cancelled"); });
  const auto search = [&] {
    for (int round = 0; round < 10'000; ++round) {
      require_no_clash(list);
    }
  };
  EXPECT_TRUE(refuses<error>(search, {"cancelled"}));
}

TEST(Route, FollowsTheKindsOfMemory) {
  const place pageable;
  const place pinned{memory_kind::pinned, -1, true};
  const place unmapped{memory_kind::pinned, -1, false};
  const place first{memory_kind::device, 0, true};
  const place second{memory_kind::device, 1, true};
  const place managed{memory_kind::managed, 0, true};
  const shape narrow = rows_of(2, {100, 8, 8});
  const shape wide = rows_of(512, {100, 1024, 1024});
  const auto way = [](const place& src, const place& dst, const shape* strided = nullptr,
                      bool capturing = false) {
    return name_of(choose_route(src, dst, strided, capturing, {16, 64}));
  };
  EXPECT_EQ(way(pageable, first), "staged up");
  EXPECT_EQ(way(managed, pageable), "staged down");
  EXPECT_EQ(way(pageable, pinned), "cpu");
  EXPECT_EQ(way(pinned, first, &wide), "direct");
  EXPECT_EQ(way(first, pinned, &narrow), "staged down");
  EXPECT_EQ(way(first, pinned, &narrow, true), "direct");
  EXPECT_EQ(way(unmapped, first), "dma");
  EXPECT_EQ(way(unmapped, first, &wide), "staged up");
  EXPECT_EQ(way(first, first, &narrow), "direct");
  EXPECT_EQ(way(first, second), "peer");
  EXPECT_EQ(way(first, second, &wide), "relay");
}

}  // namespace
}  // namespace ferry::test
