#include "support/support.hpp"

#include <ferry/add.hpp>
#include <ferry/array.hpp>
#include <ferry/pipeline.hpp>
#include <ferry/pool.hpp>

#include <numeric>
#include <set>
#include <thread>

namespace ferry::test {
namespace {

// The callables use ferry's own kernels, which both back ends can run.
class Pipeline : public testing::Test {
 protected:
  static constexpr int count = 50000;

  Pipeline() { std::iota(numbers.begin(), numbers.end(), 1); }

  static void twice(const chunk& part, view<const int, 1> in, view<int, 1> out) {
    add(in, in, out, part.stream);
  }

  /// The first `rows` are twice `numbers`, and the rest untouched.
  void expect_doubled(std::ptrdiff_t rows) const {
    std::vector<int> expected(count);
    std::transform(numbers.begin(), numbers.begin() + rows, expected.begin(),
                   [](int value) { return 2 * value; });
    EXPECT_TRUE(results == expected);
  }

  small_engine shrunk;
  std::vector<int> numbers = std::vector<int>(count);
  std::vector<int> results = std::vector<int>(count);
};

TEST_F(Pipeline, CoversEveryRowOnceInOrderFromAnyMemory) {
  for (const location from : all_locations()) {
    for (const location to : all_locations()) {
      const bytes contents = random_bytes(100001);
      const block src(from, contents);
      const block dst(to, bytes(contents.size()));
      std::ptrdiff_t next = 0;
      const std::ptrdiff_t done = pipeline(
          inputs(src.span()), outputs(dst.span()), [&](const chunk& part, auto in, auto out) {
            EXPECT_EQ(part.offset, std::exchange(next, next + part.rows));
            ferry::copy(in, out, part.stream);
          });
      EXPECT_EQ(done, 100001);
      ASSERT_TRUE(same(dst.contents(), contents)) << from << " to " << to;
    }
  }
}

TEST_F(Pipeline, TakesManyArraysOfAnyRankAndStrides) {
  const view<const int, 2> pairs = view<const int, 2>(numbers.data(), {2, count / 2}).transposed();
  const std::vector<double> weights(count / 2, 0.25);
  std::vector<double> doubled(count / 2);
  const auto sums = as_view(results).slice(0, 0, count, 2);
  pipeline(inputs(pairs, weights), outputs(sums, doubled),
           [](const chunk& part, view<const int, 2> in, auto weight, auto sum, auto out) {
             EXPECT_EQ(in.strides(), dims<2>(8, 4));
             add(in.select(1, 0), in.select(1, 1), sum, part.stream);
             add(weight, weight, out, part.stream);
           });
  for (int row = 0; row < count / 2; ++row) {
    ASSERT_EQ(sums[row], 2 * (row + 1) + count / 2);
  }
  EXPECT_EQ(doubled, std::vector<double>(count / 2, 0.5));
}

TEST_F(Pipeline, WorksInPlaceAndWithoutInputsOrOutputs) {
  results = numbers;
  pipeline(inputs(results), outputs(results), twice);
  expect_doubled(count);
  device_array<int> kept(count);
  pipeline(inputs(numbers), outputs(), [&](const chunk& part, auto in) {
    ferry::copy(in, kept.view().block({part.offset}, {part.rows}), part.stream);
  });
  pipeline(inputs(), outputs(results), [&](const chunk& part, auto out) {
    ferry::copy(kept.view().block({part.offset}, {part.rows}), out, part.stream);
  });
  EXPECT_TRUE(results == numbers);
  EXPECT_EQ(pipeline(inputs(std::span<int>()), outputs(std::span<int>()), twice), 0);
}

TEST_F(Pipeline, AHaloServesAStencil) {
  constexpr int halo = 3;
  const auto add_neighbours = [](const chunk& part, auto in, auto out) {
    EXPECT_EQ(in.extent(0), part.halo_before + part.rows + part.halo_after);
    // The rows at the ends of the array lack a neighbour, and are passed through.
    ferry::copy(in.block({part.halo_before}, {part.rows}), out, part.stream);
    const std::ptrdiff_t inner = std::max<std::ptrdiff_t>(in.extent(0) - halo - halo, 0);
    if (inner > 0) {
      add(in.block({0}, {inner}), in.block({2 * halo}, {inner}),
          out.block({halo - part.halo_before}, {inner}), part.stream);
    }
  };
  pipeline(inputs(numbers), outputs(results), add_neighbours, {.halo = halo});
  for (int row = 0; row < count; ++row) {
    ASSERT_EQ(results[static_cast<std::size_t>(row)],
              row < halo || row >= count - halo ? row + 1 : 2 * (row + 1))
        << row;
  }
}

TEST_F(Pipeline, KeepsToItsMemoryLimit) {
  numbers.resize(300);
  for (const std::size_t limit : {8U, 20U, 1000U}) {
    std::vector<int> out(numbers.size());
    std::set<const int*> buffers;
    std::size_t held = 0;
    const auto measure = [&](const chunk& part, auto in, auto to) {
      held += buffers.insert(in.data()).second ? (in.size() + to.size()) * sizeof(int) : 0;
      twice(part, in, to);
    };
    pipeline(inputs(numbers), outputs(out), measure, {.device_memory_limit = limit});
    EXPECT_LE(held, limit);
    EXPECT_EQ(out.back(), 600);
  }
}

TEST_F(Pipeline, WaitsForItsStreamAndForSlowKernels) {
  const stream queue(device_id(device_count() - 1));
  later_on_stream(queue, [&] { numbers.front() = 9; });
  const auto slowly = [&](const chunk& part, auto in, auto out) {
    EXPECT_EQ(current_device(), queue.device());
    // The delay stands for slow work, and the test passes whatever its length.
    on_stream(part.stream, [] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
    twice(part, in, out);
  };
  pipeline(inputs(numbers), outputs(results), slowly, queue);
  expect_doubled(count);
}

TEST_F(Pipeline, AnArrayMadeOnItsStreamMayOutliveIt) {
  trim();
  const std::size_t before = stats().device_in_use;
  device_array<int> scratch;
  pipeline(inputs(numbers), outputs(results), [&](const chunk& part, auto in, auto out) {
    scratch = device_array<int>(10, part.stream);
    twice(part, in, out);
  });
  scratch = {};
  trim();
  EXPECT_EQ(stats().device_in_use, before);
}

TEST_F(Pipeline, ReportsProgressOnTheCallersThread) {
  std::ptrdiff_t last = 0;
  const auto progress = [&, caller = std::this_thread::get_id()](std::ptrdiff_t done,
                                                                 std::ptrdiff_t total) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_GT(done, std::exchange(last, done));
    EXPECT_EQ(total, count);
    EXPECT_EQ(results[static_cast<std::size_t>(done - 1)], 2 * done);
    return true;
  };
  pipeline(inputs(numbers), outputs(results), twice, {.progress = progress});
  EXPECT_EQ(last, count);
}

TEST_F(Pipeline, CancellingLeavesAWholePrefix) {
  const std::ptrdiff_t done = pipeline(inputs(numbers), outputs(results), twice,
                                       {.progress = [](auto, auto) { return false; }});
  EXPECT_GT(done, 0);
  EXPECT_LT(done, count);
  expect_doubled(done);
}

TEST_F(Pipeline, AnExceptionDrainsTheWorkAndReachesTheCaller) {
  std::ptrdiff_t failed_at = 0;
  const auto fail_midway = [&](const chunk& part, auto in, auto out) {
    twice(part, in, out);
    if (part.offset > count / 2) {
      later_on_stream(part.stream, [&failed_at, part] { failed_at = part.offset; });
      throw std::domain_error("mine");
    }
  };
  EXPECT_TRUE(refuses<std::domain_error>(
      [&] { pipeline(inputs(numbers), outputs(results), fail_midway); }, {"mine"}));
  EXPECT_GT(failed_at, count / 2);
  expect_doubled(failed_at);
}

TEST_F(Pipeline, AFailureOfAnyCallEndsItCleanly) {
  REQUIRE_SIMULATOR();
  for (int skip = 0; skip < 400; skip += 1 + skip / 20) {
    simulator()->failures().inject("", cudaErrorUnknown, skip);
    const bool threw =
        refuses<error>([&] { pipeline(inputs(numbers), outputs(results), twice); }, {});
    simulator()->failures().clear();
    if (!threw) {
      expect_doubled(count);
    }
    std::ranges::fill(results, 0);
  }
  pipeline(inputs(numbers), outputs(results), twice);
  expect_doubled(count);
}

TEST_F(Pipeline, RefusesBadInputWithNothingWritten) {
  const std::span<int> all(results);
  const auto never = [](auto...) { FAIL(); };
  EXPECT_TRUE(refuses([&] { pipeline(inputs(numbers), outputs(all.first(5)), never); },
                      {"output 0", "(5)", "50000 rows"}));
  EXPECT_TRUE(refuses([&] { pipeline(inputs(all), outputs(all), never, {.halo = 1}); },
                      {"overlaps", "halo"}));
  EXPECT_TRUE(refuses([&] { pipeline(inputs(all.first(9)), outputs(all.subspan(1, 9)), never); },
                      {"overlaps"}));
  EXPECT_TRUE(refuses([&] { pipeline(inputs(), outputs(all, all), never); }, {"overlaps"}));
  EXPECT_TRUE(refuses([&] { pipeline(inputs(numbers), outputs(all), never, {.halo = -1}); },
                      {"halo is -1"}));
  EXPECT_TRUE(refuses(
      [&] {
        pipeline(inputs(numbers), outputs(all), never, {.halo = 1, .device_memory_limit = 15});
      },
      {"16 bytes", "is 15"}));
  expect_doubled(0);
}

}  // namespace
}  // namespace ferry::test
