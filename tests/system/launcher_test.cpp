#include "system/launcher.hpp"

#include "support/support.hpp"

#include <map>

namespace ferry::test {
namespace {

detail::environment environment_of(std::map<std::string, std::string> variables) {
  return [variables = std::move(variables)](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  };
}

int local_ranks_with(std::map<std::string, std::string> variables) {
  return detail::read_settings(environment_of(std::move(variables))).local_ranks;
}

TEST(Launcher, EachCountsItsOwnRanksThoughSlurmStartedIt) {
  for (const char* name :
       {"LOCAL_WORLD_SIZE", "LOCAL_SIZE", "HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
        "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"}) {
    EXPECT_EQ(local_ranks_with(
                  {{name, "8"}, {"SLURM_STEP_TASKS_PER_NODE", "1(x4)"}, {"SLURM_NODEID", "3"}}),
              8)
        << name;
  }
}

TEST(Launcher, SlurmGivesEachNodeItsOwnCount) {
  const std::map<std::string, std::vector<int>> lists{
      {"2,1", {2, 1}}, {"4(x2),3", {4, 4, 3}}, {"1,16(x3),2(x2)", {1, 16, 16, 16, 2, 2}}};
  for (const auto& [list, counts] : lists) {
    for (std::size_t node = 0; node < counts.size(); ++node) {
      EXPECT_EQ(local_ranks_with(
                    {{"SLURM_STEP_TASKS_PER_NODE", list}, {"SLURM_NODEID", std::to_string(node)}}),
                counts[node])
          << list << " on node " << node;
    }
  }
}

TEST(Launcher, ABadValueCountsAsNone) {
  for (const char* list : {"", ",", "(x", "junk", "0", "-2", "99999999999", "2(x,"}) {
    EXPECT_EQ(local_ranks_with({{"SLURM_STEP_TASKS_PER_NODE", list}, {"SLURM_NODEID", "1"}}), 1)
        << list;
  }
}

TEST(Launcher, TheInnermostGivesThePlaceInTheJob) {
  std::map<std::string, std::string> variables{{"SLURM_PROCID", "1"}, {"SLURM_LOCALID", "0"}};
  const auto place = [&] {
    const detail::job_place found =
        detail::read_job_place(environment_of(variables)).value_or(detail::job_place{});
    return std::vector{found.rank, found.ranks, found.local_rank};
  };
  EXPECT_EQ(place(), (std::vector{0, 0, 0})) << "a batch script has no step";
  variables["SLURM_STEP_NUM_TASKS"] = "2";
  EXPECT_EQ(place(), (std::vector{1, 2, 0}));
  variables.insert({{"RANK", "11"}, {"WORLD_SIZE", "16"}, {"LOCAL_RANK", "3"}});
  EXPECT_EQ(place(), (std::vector{11, 16, 3}));
}

}  // namespace
}  // namespace ferry::test
