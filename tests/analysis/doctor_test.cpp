#include "doctor/other_load.hpp"
#include "doctor/rules.hpp"
#include "support/support.hpp"

namespace ferry::tools {
namespace {

using ids = std::vector<std::string>;

/// One H100 on PCIe 5, in a machine with two sockets.
class Doctor : public testing::Test {
 protected:
  /// A serious finding has a "!".
  ids findings() const {
    ids all;
    for (const finding& each : diagnose(machine).findings) {
      EXPECT_FALSE(each.evidence.empty() || each.remedy.empty());
      EXPECT_TRUE((each.cost > 0 || each.id == "not-measured") && each.cost <= 1);
      all.push_back(each.id + (each.serious ? "!" : ""));
    }
    return all;
  }

  std::string found(const std::string& what) const {
    const diagnosis all = diagnose(machine);
    return std::ranges::find(all.readings, what, &reading::what)->found;
  }

  void train(pcie_link link, double rate) {
    gpu.link.now = link;
    gpu.pinned_up = gpu.pinned_down = rate;
  }

  machine_facts machine{.visible_gpus = 1,
                        .expected_gpus = 1,
                        .gpus = {{.name = "H100",
                                  .link = {{{5, 16}}, {{5, 16}}, 5, 16},
                                  .others = {0, 0},
                                  .allowed_cpus_near = 16,
                                  .pinned_up = 54,
                                  .pinned_down = 53,
                                  .ferry_up = 48,
                                  .ferry_down = 50,
                                  .memory_rate = 3100,
                                  .rated_memory_rate = 3350}},
                        .cpus = {32, 32, {}, 1},
                        .numa_nodes = 2,
                        .host_copy_rate = 90,
                        .huge_page_mode = "madvise"};
  gpu_facts& gpu = machine.gpus.front();
};

TEST_F(Doctor, FindsNothingOnAHealthyMachine) { EXPECT_EQ(findings(), ids{}); }

TEST_F(Doctor, NeverGuessesWhatItCouldNotRead) {
  machine = {.visible_gpus = 1, .gpus = {{}}, .numa_nodes = 2};
  EXPECT_EQ(findings(), ids{});
  for (const char* what : {"link under load", "other load", "huge pages", "pinned up",
                           "GPU memory reads", "allowed CPUs on its node", "host memory copy"}) {
    EXPECT_EQ(found(what), "unknown") << what;
  }
}

TEST_F(Doctor, CountsTheGpus) {
  machine.expected_gpus = 2;
  EXPECT_EQ(findings(), ids{"missing-gpus!"});
  machine = {};
  EXPECT_EQ(findings(), ids{"no-gpu!"});
}

TEST_F(Doctor, ReportsAGpuThatFails) {
  gpu.failure = "cudaErrorECCUncorrectable";
  EXPECT_EQ(findings(), ids{"gpu-failed!"});
}

TEST_F(Doctor, DoesNotCallAGpuHealthyThatItCouldNotMeasure) {
  gpu = {.name = "H100", .no_room = "cudaMalloc failed"};
  EXPECT_EQ(findings(), ids{"not-measured"});
}

TEST_F(Doctor, ANarrowLinkIsSeriousOnlyIfTheSlotIsKnownToBeWider) {
  train({5, 8}, 27);
  EXPECT_EQ(findings(), ids{"link-width!"});
  gpu.link.slot_width = 8;
  EXPECT_EQ(findings(), ids{"link-width"});
  gpu.link.slot_width.reset();
  EXPECT_EQ(findings(), ids{"link-width"});
  EXPECT_TRUE(test::mentions(diagnose(machine).findings.front().remedy, {"usual in a cloud"}));
}

TEST_F(Doctor, AnOldGenerationIsSeriousOnlyIfTheSlotIsKnownToBeNewer) {
  train({4, 16}, 26);
  EXPECT_EQ(findings(), ids{"link-generation!"});
  gpu.link.slot_generation = 4;
  EXPECT_EQ(findings(), ids{"link-generation"});
  gpu.link.slot_generation.reset();
  EXPECT_EQ(findings(), ids{"link-generation"});
}

TEST_F(Doctor, DisbelievesALinkThatIsSlowerThanTheCopies) {
  train({4, 1}, 54);
  EXPECT_EQ(findings(), ids{});
  EXPECT_EQ(found("link under load"), "unknown");
}

TEST_F(Doctor, FindsASlowLinkInEitherDirection) {
  gpu.pinned_down = 35;
  EXPECT_EQ(findings(), ids{"link-slow"});
  gpu.pinned_up = 20;
  EXPECT_EQ(findings(), ids{"link-slow!"});
}

TEST_F(Doctor, FindsSlowGpuMemory) {
  gpu.memory_rate = 2000;
  EXPECT_EQ(findings(), ids{"gpu-memory-slow"});
}

TEST_F(Doctor, OtherLoadExcusesALowRate) {
  gpu.others = {1, 0};
  EXPECT_EQ(findings(), ids{"gpu-busy"});
  gpu.others = {{}, 90};
  gpu.memory_rate = 1000;
  EXPECT_EQ(findings(), (ids{"gpu-memory-slow", "gpu-busy"}));
}

TEST_F(Doctor, SamplesAgainAfterAnotherProgramHasEnded) {
  using namespace std::chrono_literals;
  std::chrono::milliseconds clock{};
  const auto sample_when = [&](nvml::gpu_load load, std::chrono::milliseconds idle_from) {
    clock = {};
    sample_other_load(
        machine.gpus, [&](int) { return clock < idle_from ? load : nvml::gpu_load{0, 0}; },
        [&](std::chrono::milliseconds time) { clock += time; });
  };
  gpu.pinned_up = 20;
  sample_when({0, 12}, 2s);
  EXPECT_EQ(findings(), ids{"link-slow!"});
  // The load of another container lasts, though it shows no process.
  sample_when({0, 12}, 1h);
  EXPECT_EQ(findings(), (ids{"link-slow", "gpu-busy"}));
  for (const nvml::gpu_load beyond_doubt : {nvml::gpu_load{0, 0}, nvml::gpu_load{1, 90}}) {
    sample_when(beyond_doubt, 1h);
    EXPECT_EQ(clock.count(), 0);
  }
}

TEST_F(Doctor, FindsFarPlacementOnlyWhereThereAreSeveralNodes) {
  gpu.allowed_cpus_near = 0;
  EXPECT_EQ(findings(), ids{"numa-far"});
  machine.numa_nodes = 1;
  EXPECT_EQ(findings(), ids{});
}

TEST_F(Doctor, TellsAQuotaFromFewCpus) {
  machine.host_copy_rate = 15;
  machine.cpus.quota = 2.5;
  EXPECT_EQ(findings(), ids{"cpu-quota"});
  machine.cpus = {32, 2, 16, 1};
  EXPECT_EQ(findings(), ids{"few-cpus"});
  machine.cpus = {32, 32, {}, 8};
  EXPECT_EQ(findings(), ids{"few-cpus"});
}

TEST_F(Doctor, ASlowerLinkNeedsFewerCpus) {
  gpu.link = {{{3, 16}}, {{3, 16}}, 3};
  train({3, 16}, 12);
  machine.cpus.allowed = 2;
  EXPECT_EQ(findings(), ids{});
}

TEST_F(Doctor, FindsHostMemoryThatIsSlowerThanTheLink) {
  machine.host_copy_rate = 30;
  EXPECT_EQ(findings(), ids{"host-memory-slow"});
}

TEST_F(Doctor, PutsTheCostliestFirst) {
  machine.huge_page_mode = "never";
  gpu.allowed_cpus_near = 0;
  train({5, 4}, 13);
  EXPECT_EQ(findings(), (ids{"link-width!", "numa-far", "huge-pages-off"}));
}

}  // namespace
}  // namespace ferry::tools
