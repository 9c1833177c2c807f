#include "trace/findings.hpp"

#include "results/json_io.hpp"
#include "support/support.hpp"

#include <set>

namespace ferry::tools {
namespace {

using detail::mib;

row rate(const std::string& variant, std::size_t bytes, double figure) {
  return {.suite = "calibration",
          .name = "ferry",
          .variant = variant,
          .direction = "up",
          .bytes = bytes,
          .median = figure};
}

const std::vector<row> rates{rate("dense", mib, 10), rate("dense", 256 * mib, 50),
                             rate("one small copy", 4096, 10)};

call_group uploads(std::size_t count, std::size_t each, double seconds) {
  return {.site = "here",
          .call = "copy",
          .direction = "up",
          .memory = "pageable",
          .count = count,
          .bytes = count * each,
          .seconds = seconds};
}

TEST(Findings, TheSavingLeavesOutTheWaitForEarlierWorkAndFerrysOwnTime) {
  call_group calls = uploads(10, 1'000'000'000, 5);
  calls.gpu_seconds = 2;
  calls.asynchronous = true;
  const std::vector<waste> found = find_waste({&calls, 1}, rates);
  ASSERT_EQ(found.size(), 2U);
  EXPECT_EQ(found[0].id, "blocked-async");
  EXPECT_DOUBLE_EQ(found[0].seconds, 3.2);
  EXPECT_EQ(found[1].id, "pageable-copies");
  EXPECT_DOUBLE_EQ(found[1].seconds, 2);
  EXPECT_DOUBLE_EQ(found[1].saving.value_or(0), 1.8);
}

TEST(Findings, TheRateIsThatOfTheCopysSize) {
  const call_group calls = uploads(1000, 2'000'000, 1);
  EXPECT_DOUBLE_EQ(find_waste({&calls, 1}, rates).at(0).saving.value_or(0), 0.8);
  EXPECT_FALSE(find_waste({&calls, 1}, {}).at(0).saving);
}

TEST(Findings, TinyCopiesCostNoMoreThanTheirCalls) {
  const call_group calls = uploads(1000, 4, 30);
  EXPECT_DOUBLE_EQ(find_waste({&calls, 1}, rates).at(0).seconds, 0.01);
}

TEST(Findings, AGoodProgramHasNone) {
  std::vector<call_group> calls{
      uploads(99, 4, 1),
      uploads(1000, 100 * mib, 1),
      {.site = "pool", .call = "allocate", .count = 500, .bytes = mib, .seconds = 1}};
  calls[1].memory = "pinned";
  calls[1].asynchronous = true;
  EXPECT_TRUE(find_waste(calls, rates).empty());
  EXPECT_FALSE(needs_rates(calls));
}

std::vector<waste> findings_in(const std::string& recorded) {
  const result_file file = read_results(FERRY_TEST_DATA "/" + recorded);
  return find_waste(file.trace.value_or(traced_run()).calls, file.results);
}

TEST(Findings, ARecordedWastefulProgramHasEveryKind) {
  std::set<std::string> ids;
  for (const waste& each : findings_in("trace-waste.json")) {
    ids.insert(each.id);
    EXPECT_TRUE(each.saving && each.saving <= each.seconds) << each.id;
  }
  EXPECT_EQ(ids, (std::set<std::string>{"blocked-async", "narrow-rows", "pageable-copies",
                                        "repeated-allocation", "repeated-pinning", "tiny-copies",
                                        "unused-pinned"}));
}

TEST(Findings, ARecordedPyTorchProgramLosesMostToItsDownloads) {
  const std::vector<waste> found = findings_in("trace-torch.json");
  ASSERT_FALSE(found.empty());
  EXPECT_EQ(found[0].id, "pageable-copies");
  EXPECT_TRUE(test::mentions(found[0].site, {".py:", "download"}));
  EXPECT_GT(found[0].saving, 0.8 * found[0].seconds);
}

}  // namespace
}  // namespace ferry::tools
