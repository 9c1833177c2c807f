#include "support/process.hpp"
#include "support/support.hpp"

#include <nlohmann/json.hpp>

#include <set>

namespace ferry::test {
namespace {

outcome command(const std::string& arguments, const std::string& prefix = "") {
  return run_command(prefix + " " FERRY_COMMAND " " + arguments);
}

nlohmann::json report_of(const std::string& arguments) {
  const scratch_folder folder;
  const outcome ended = command("bench " + arguments + " --json " + folder / "out.json");
  EXPECT_EQ(ended.status, 0) << ended.err;
  EXPECT_EQ(static_cast<bool>(mentions(ended.out, {"a CPU's"})), simulator() != nullptr);
  return nlohmann::json::parse(read_file(folder / "out.json"));
}

TEST(Command, InfoSaysWhatIsSupported) {
  const outcome ended = command("info");
  EXPECT_EQ(ended.status, 0);
  EXPECT_TRUE(
      mentions(ended.out, {"Device 0", "mapped memory", "memory pools", "managed memory", "CPUs"}));
}

TEST(Command, WithoutAGpuFallsBackAndSaysSo) {
  EXPECT_TRUE(mentions(command("info", "FERRY_BACKEND= CUDA_VISIBLE_DEVICES=").out,
                       {"host back end", "simulated"}));
  EXPECT_EQ(command("info", "FERRY_BACKEND=cuda CUDA_VISIBLE_DEVICES=").status, 1);
}

TEST(Command, BenchReportsEveryCaseEachWay) {
  const nlohmann::json report = report_of("--size '1.5 mb' --repeat 3");
  EXPECT_EQ(report["schema"], 1);
  EXPECT_EQ(report["backend"], simulator() != nullptr ? "host" : "cuda");
  EXPECT_FALSE(report["machine"]["uuid"].empty());
  std::multiset<std::string> cases;
  for (const nlohmann::json& each : report["results"]) {
    const std::string name = each["case"];
    cases.insert(name);
    EXPECT_EQ(each["bytes"], 1500000);
    if (simulator() == nullptr && name.starts_with("managed")) {
      EXPECT_TRUE(each.contains("skipped") && !each.contains("median"));
      continue;
    }
    EXPECT_EQ(each["samples"], 3);
    EXPECT_EQ(each["verified"], true);
    EXPECT_EQ(each["unit"], "GB/s");
    EXPECT_TRUE(each["min"] > 0 && each["min"] <= each["median"] && each["median"] <= each["max"]);
  }
  for (const char* name : {"pageable", "pinned", "write-combined", "mapped", "managed",
                           "managed-faults", "managed-prefetch", "ferry"}) {
    EXPECT_EQ(cases.count(name), 2U) << name;
  }
}

TEST(Command, EverySuiteVerifiesItsBytes) {
  REQUIRE_SIMULATOR();
  for (const char* suite : {"sweep --size 5K", "strided --size 1", "batch --size 1M",
                            "alloc --size 1M", "kernels --size 20K", "overlap --size 20K"}) {
    const nlohmann::json report = report_of(std::string(suite) + " --repeat 1");
    EXPECT_GE(report["results"].size(), 4U) << suite;
    for (const nlohmann::json& each : report["results"]) {
      EXPECT_TRUE(each.contains("skipped") || each["verified"] == true) << each;
    }
  }
}

TEST(Command, UsageErrorsExitWithTwo) {
  for (const auto& [arguments, word] : std::vector<std::pair<std::string, std::string>>{
           {"", "bench"},
           {"dance", "dance"},
           {"bench nonsense", "nonsense"},
           {"bench --size 1,5G", "comma"},
           {"bench --size=-1", "less than one byte"},
           {"bench --size 0", "less than one byte"},
           {"bench --repeat 0", "--repeat"},
           {"bench --device 99", "device 99 does not exist"}}) {
    const outcome ended = command(arguments);
    EXPECT_EQ(ended.status, 2) << arguments;
    EXPECT_EQ(ended.out, "") << arguments;
    EXPECT_TRUE(mentions(ended.err, {word}));
  }
}

TEST(Command, AFailedRunLeavesTheOldReportWhole) {
  const scratch_folder folder;
  write_file(folder / "out.json", "old");
  const outcome too_large = command("bench --size 1000T --json " + folder / "out.json");
  EXPECT_EQ(too_large.status, 1);
  EXPECT_TRUE(mentions(too_large.err, {"smaller --size"}));
  EXPECT_EQ(read_file(folder / "out.json"), "old");
  const outcome nowhere = command("bench --json " + folder / "missing/out.json");
  EXPECT_EQ(nowhere.status, 1);
  EXPECT_TRUE(mentions(nowhere.err, {"missing/out.json", "No such file"}));
}

}  // namespace
}  // namespace ferry::test
