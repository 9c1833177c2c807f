#include "support/random_layout.hpp"
#include "support/support.hpp"

#include <ferry/add.hpp>
#include <ferry/array.hpp>
#include <ferry/fill.hpp>
#include <ferry/matmul.hpp>
#include <ferry/pitched_array.hpp>
#include <ferry/pool.hpp>

#include <cmath>
#include <cstring>
#include <limits>

namespace ferry::test {
namespace {

/// Random numbers in a random layout, between random guard bytes.
template <class T>
struct random_operand {
  random_operand(std::mt19937_64& random, const numbers& extents, location where, bool is_input)
      : shape(random, extents, sizeof(T), is_input),
        offsets(shape.offsets()),
        contents(with_numbers(random)),
        memory(where, contents) {}

  bytes with_numbers(std::mt19937_64& random) const {
    bytes made = random_bytes(shape.allocation, random());
    for (const std::ptrdiff_t offset : offsets) {
      const T value = std::is_integral_v<T>
                          ? static_cast<T>(random())
                          : static_cast<T>(static_cast<double>(random() % 2000001) / 1e6 - 1);
      std::memcpy(made.data() + offset, &value, sizeof value);
    }
    return made;
  }

  [[nodiscard]] std::vector<T> values_in(const bytes& raw) const {
    std::vector<T> values(offsets.size());
    for (std::size_t index = 0; index < values.size(); ++index) {
      std::memcpy(&values[index], raw.data() + offsets[index], sizeof(T));
    }
    return values;
  }

  /// The original contents, with `values` in place of the elements.
  [[nodiscard]] bytes holding(const std::vector<T>& values) const {
    bytes raw = contents;
    for (std::size_t index = 0; index < values.size(); ++index) {
      std::memcpy(raw.data() + offsets[index], &values[index], sizeof(T));
    }
    return raw;
  }

  [[nodiscard]] detail::layout layout() const { return shape.over(memory); }

  random_layout shape;
  numbers offsets;
  bytes contents;
  block memory;
};

location random_location(std::mt19937_64& random, std::uint64_t seed) {
  return seed % 2 == 0 ? location{memory_kind::device} : one_of(random, all_locations());
}

template <class T>
void check_random_sums() {
  const small_engine shrunk;
  for (std::uint64_t seed = 0; seed < 80; ++seed) {
    std::mt19937_64 random(seed);
    const numbers extents = random_extents(random, 15000);
    const random_operand<T> a(random, extents, random_location(random, seed), true);
    const random_operand<T> b(random, extents, random_location(random, seed), true);
    const random_operand<T> c(random, extents, random_location(random, seed), false);
    const random_operand<T>& first = seed % 3 == 0 ? c : a;
    detail::add(first.layout(), b.layout(), c.layout(), detail::number_type_of<T>, cudaStreamLegacy,
                detail::completion::everything);
    std::vector<T> sums = first.values_in(first.contents);
    std::ranges::transform(sums, b.values_in(b.contents), sums.begin(), std::plus());
    ASSERT_TRUE(same(c.memory.contents(), c.holding(sums))) << "seed " << seed;
  }
}

TEST(Add, RandomLayoutsOf32BitIntegers) { check_random_sums<std::uint32_t>(); }
TEST(Add, RandomLayoutsOf64BitIntegers) { check_random_sums<std::uint64_t>(); }
TEST(Add, RandomLayoutsOfFloats) { check_random_sums<float>(); }
TEST(Add, RandomLayoutsOfDoubles) { check_random_sums<double>(); }

TEST(Add, WrapsIntegersAndPropagatesNonNumbers) {
  std::vector<int> sums{std::numeric_limits<int>::max(), -5};
  add(sums, std::vector{1, 2}, sums);
  EXPECT_EQ(sums, (std::vector{std::numeric_limits<int>::min(), -3}));
  constexpr float infinity = std::numeric_limits<float>::infinity();
  std::vector<float> out(2);
  add(std::vector{infinity, infinity}, std::vector{1.0F, -infinity}, out);
  EXPECT_EQ(out[0], infinity);
  EXPECT_TRUE(std::isnan(out[1]));
}

TEST(Add, FollowsItsStream) {
  const stream queue;
  std::vector<int> host(1003);
  device_array<int> gpu(host.size());
  ferry::fill(gpu, 1, queue);
  later_on_stream(queue, [&] { host.back() = 5; });
  add(gpu, gpu, gpu, queue);
  add(host, gpu, host, queue);
  EXPECT_EQ(host.front(), 2);
  EXPECT_EQ(host.back(), 7);
}

TEST(Add, RefusesBadInputWithNothingWritten) {
  std::vector<int> all{1, 2, 3, 4};
  const std::span<int> head = std::span(all).first(3);
  EXPECT_TRUE(refuses([&] { add(all, head, all); }, {"(4), (3) and (4)"}));
  EXPECT_TRUE(
      refuses([&] { add(head, head, std::span(all).last(3)); }, {"overlaps", "very same view"}));
  EXPECT_TRUE(
      refuses([&] { add(head, head, view<int, 1>(&all[3], {3}, {0})); }, {"overlap each other"}));
  EXPECT_EQ(all, (std::vector{1, 2, 3, 4}));
}

template <class T>
void check_product(std::uint64_t seed, std::ptrdiff_t m, std::ptrdiff_t n, std::ptrdiff_t k,
                   const matmul_options& options) {
  std::mt19937_64 random(seed);
  const random_operand<T> a(random, {m, k}, random_location(random, seed), true);
  const random_operand<T> b(random, {k, n}, random_location(random, seed), true);
  const random_operand<T> c(random, {m, n}, random_location(random, seed), false);
  detail::matmul(a.layout(), b.layout(), c.layout(), detail::number_type_of<T>, options,
                 cudaStreamLegacy, detail::completion::everything);
  const std::vector<T> left = a.values_in(a.contents);
  const std::vector<T> right = b.values_in(b.contents);
  const bytes written = c.memory.contents();
  const std::vector<T> actual = c.values_in(written);
  ASSERT_TRUE(same(written, c.holding(actual))) << "a gap was written, seed " << seed;
  for (std::ptrdiff_t index = 0; index < m * n; ++index) {
    const T* row = left.data() + index / n * k;
    const T* column = right.data() + index % n;
    double sum = 0;
    double magnitude = 0;
    for (std::ptrdiff_t inner = 0; inner < k; ++inner) {
      const double term = static_cast<double>(row[inner]) * static_cast<double>(column[inner * n]);
      sum += term;
      magnitude += term < 0 ? -term : term;
    }
    // The textbook bound on the rounding of a dot product, which TF32 would miss by far.
    ASSERT_NEAR(actual[static_cast<std::size_t>(index)], sum,
                static_cast<double>(k) * std::numeric_limits<T>::epsilon() * magnitude)
        << "seed " << seed << ", (" << m << ", " << n << ", " << k << ") at " << index;
  }
}

template <class T>
void check_random_products() {
  const small_engine shrunk;
  constexpr std::array kernels{matmul_kernel::tuned, matmul_kernel::tuned, matmul_kernel::tuned,
                               matmul_kernel::tiled, matmul_kernel::naive};
  for (std::uint64_t seed = 0; seed < 120 && !testing::Test::HasFailure(); ++seed) {
    std::mt19937_64 random(~seed);
    const auto extent = [&](std::ptrdiff_t most) {
      const std::ptrdiff_t any = between(random, 1, one_of(random, numbers{4, 40, most}));
      return seed % 4 < 2 ? detail::round_up<std::ptrdiff_t>(any, 4) : any;
    };
    const std::ptrdiff_t m = extent(270);
    const std::ptrdiff_t n = extent(270);
    check_product<T>(
        seed, m, n, extent(90),
        {one_of(random, kernels), one_of(random, std::array{16 * kib, 64 * kib, mib})});
  }
}

TEST(Matmul, RandomSizesAndLayoutsOfFloats) { check_random_products<float>(); }
TEST(Matmul, ALongInnerAxis) {
  check_product<float>(0, 9, 7, 3001, {});
  check_product<double>(0, 9, 7, 9001, {});
}
TEST(Matmul, RandomSizesAndLayoutsOfDoubles) { check_random_products<double>(); }

// Only this many tiles choose the larger tiling, and only this many bytes download in strips.
TEST(Matmul, LargeProductsAreExactInEveryOrientation) {
  REQUIRE_GPU();
  for (const auto& [m, n, k] :
       {std::tuple(2048, 2048, 37), std::tuple(2047, 2045, 20), std::tuple(4100, 4200, 2100)}) {
    for (unsigned turned = 0; turned < 8; ++turned) {
      const auto oriented = [turned](auto& storage, unsigned bit, int rows, int columns) {
        return (turned >> bit & 1U) == 0
                   ? view<float, 2>(storage.data(), {rows, columns})
                   : view<float, 2>(storage.data(), {columns, rows}).transposed();
      };
      // Every row of a is the same up to a factor, and likewise every column of b.
      std::vector<float> steps(static_cast<std::size_t>(std::max({m, n, k})));
      std::ranges::generate(
          steps, [next = 0]() mutable { return static_cast<float>(next++ * 5 % 7 - 2); });
      const auto line = [&](int rows, int columns) {
        return view<const float, 2>(steps.data(), {rows, columns});
      };
      host_array<float> a(m * k);
      host_array<float> b(k * n);
      host_array<float> c(m * n);
      matmul(line(m, 1), line(1, k), oriented(a, 0, m, k), {matmul_kernel::naive});
      matmul(line(k, 1), line(1, n), oriented(b, 1, k, n), {matmul_kernel::naive});
      const view<float, 2> product = oriented(c, 2, m, n);
      matmul(oriented(a, 0, m, k), oriented(b, 1, k, n), product);
      const float squares =
          std::inner_product(steps.begin(), steps.begin() + k, steps.begin(), 0.0F);
      const float* factor = steps.data();
      int wrong = 0;
      for (int index = static_cast<int>(turned); index < m * n; index += 11) {
        wrong += product(index / n, index % n) == factor[index / n] * factor[index % n] * squares
                     ? 0
                     : 1;
      }
      ASSERT_EQ(wrong, 0) << m << " by " << n << ", orientation " << turned;
    }
  }
}

TEST(Matmul, KeepsToItsMemoryLimit) {
  REQUIRE_SIMULATOR();
  host_array<float, 2> a(200, 200);
  host_array<float, 2> c(200, 200);
  fill(a, 1);
  // Anything past the limit would find the device full.
  const device_array<char> hog(simulator()->free_device_bytes() - 30000);
  matmul(a, a, c, {.device_memory_limit = 30000});
  EXPECT_EQ(std::ranges::count(c, 200.0F), 40000);
}

TEST(Matmul, AnInnerSizeOfZeroGivesZeros) {
  pitched_array<double, 2> c(2, 3);
  fill(c, 7);
  matmul(view<const double, 2>(nullptr, {2, 0}), view<const double, 2>(nullptr, {0, 3}), c);
  std::vector<double> values(6, 1);
  copy(c, values);
  EXPECT_EQ(values, std::vector<double>(6, 0));
}

TEST(Matmul, NonNumbersReachOnlyTheirOwnSums) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const float a[3][2] = {{infinity, 1}, {std::numeric_limits<float>::quiet_NaN(), 1}, {1, 1}};
  const float b[2][2] = {{1, 0}, {1, 1}};
  for (const matmul_kernel kernel :
       {matmul_kernel::tuned, matmul_kernel::tiled, matmul_kernel::naive}) {
    float c[3][2] = {};
    matmul(a, b, c, {kernel});
    EXPECT_EQ(c[0][0], infinity);
    EXPECT_TRUE(std::isnan(c[0][1]) && std::isnan(c[1][0]) && std::isnan(c[1][1]));
    EXPECT_EQ(c[2][0], 2);
    EXPECT_EQ(c[2][1], 1);
  }
}

TEST(Matmul, RefusesBadInputWithNothingWritten) {
  host_array<float, 2> a(40, 40);
  host_array<float, 2> c(40, 40);
  fill(a, 1);
  fill(c, 5);
  EXPECT_TRUE(refuses([&] { matmul(a.view().slice(1, 0, 3), a, c); }, {"(40, 3) times (40, 40)"}));
  EXPECT_TRUE(refuses([&] { matmul(a, a, c.view().slice(0, 0, 3)); }, {"(3, 40)"}));
  EXPECT_TRUE(refuses([&] { matmul(a, c, c); }, {"overlaps", "separate array"}));
  EXPECT_TRUE(refuses([&] { matmul(a, a, c, {.device_memory_limit = 100}); },
                      {"smallest tile", "device_memory_limit is 100"}));
  EXPECT_EQ(std::ranges::count(c, 5.0F), 1600);
}

}  // namespace
}  // namespace ferry::test
