#include "support/process.hpp"
#include "support/support.hpp"

#include <ferry/ferry.hpp>

#include <cuda_fp16.h>

#include <cfenv>
#include <cmath>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ferry::test {
namespace {

/// Runs `work` as a program does that flushes subnormal numbers and rounds upwards.
void with_odd_arithmetic(const std::function<void()>& work) {
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  constexpr unsigned flush_subnormals = 0x8040;
  _mm_setcsr(_mm_getcsr() | flush_subnormals);
#endif
  work();
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetenv(FE_DFL_ENV);
}

template <class To, class From>
std::vector<To> converted_oddly(const std::vector<From>& values) {
  const scratch_folder folder;
  save(folder / "a.npy", values);
  std::vector<To> result;
  with_odd_arithmetic([&] {
    const tensor_map loaded = load(folder / "a.npy", {.device = cpu, .float_type = dtype_of<To>});
    result = peek_values(static_cast<const To*>(loaded.at("").data()), values.size());
  });
  return result;
}

TEST(Conversion, IgnoresTheThreadsFloatingPointMode) {
  const std::vector<__half> subnormal{__half_raw{1}, __half_raw{1000}};
  EXPECT_EQ(converted_oddly<float>(subnormal), (std::vector{0x1p-24F, 1000 * 0x1p-24F}));
  EXPECT_EQ(converted_oddly<float>(std::vector{1 + 0x1p-40, 0x1p-140}),
            (std::vector{1.0F, 0x1p-140F}));
  EXPECT_EQ(converted_oddly<double>(std::vector{0x1p-140F}), std::vector{0x1p-140});
}

TEST(Arithmetic, IgnoresTheThreadsFloatingPointMode) {
  const std::vector<float> tiny(4, 0x1p-140F);
  std::vector<float> sum(4);
  with_odd_arithmetic([&] { add(tiny, tiny, sum); });
  EXPECT_EQ(sum, std::vector<float>(4, 0x1p-139F));
}

}  // namespace
}  // namespace ferry::test
