#include "bench/time_budget.hpp"

#include <gtest/gtest.h>

namespace ferry::tools {
namespace {

TEST(TimeBudget, ShrinksOnlyWorkThatIsTooLongAndOnlySoFar) {
  using std::chrono::seconds;
  EXPECT_EQ(size_within(seconds(20), 1024, seconds(0)), 1024U);
  EXPECT_EQ(size_within(seconds(20), 1024, seconds(20)), 1024U);
  EXPECT_EQ(size_within(seconds(20), 1024, seconds(21)), 512U);
  EXPECT_EQ(size_within(seconds(20), 1024, seconds(100)), 128U);
  EXPECT_EQ(size_within(seconds(20), 1024, seconds(100000)), 64U);
}

}  // namespace
}  // namespace ferry::tools
