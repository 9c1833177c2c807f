#include "system/launcher.hpp"

#include <array>
#include <charconv>
#include <string_view>

namespace ferry::detail {
namespace {

struct launcher_variables {
  const char* rank;
  const char* ranks;
  const char* local_rank;
  const char* local_ranks;
};

// A launcher comes before those that may have started it, whose variables its processes inherit:
// srun often starts one torchrun on each node. Slurm's are those of a step, since a batch script
// runs alone, whatever its job has been given.
constexpr std::array<launcher_variables, 7> launchers{{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},  // torchrun
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE"},        // DeepSpeed
    {"HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},  // MPICH and Intel MPI
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
     "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
}};

std::string_view text_of(const environment& lookup, const char* name) {
  const char* value = lookup(name);
  return value == nullptr ? "" : value;
}

/// The number that `text` starts with, unless it is negative.
std::optional<int> leading_count(std::string_view text) {
  int value = -1;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value < 0 ? std::nullopt : std::optional(value);
}

/// Slurm lists a count for each node: "4(x2),3" is two nodes with 4 tasks, and then one with 3.
/// The last entry serves all further nodes, so the other launchers' plain numbers are lists too.
std::optional<int> count_on_node(std::string_view list, int node) {
  for (std::size_t comma = list.find(','); comma != std::string_view::npos;
       comma = list.find(',')) {
    const std::size_t repeat = list.substr(0, comma).find("(x");
    node -=
        repeat == std::string_view::npos ? 1 : leading_count(list.substr(repeat + 2)).value_or(1);
    if (node < 0) {
      break;
    }
    list.remove_prefix(comma + 1);
  }
  return leading_count(list);
}

}  // namespace

std::optional<job_place> read_job_place(const environment& lookup) {
  for (const launcher_variables& names : launchers) {
    const std::optional<int> rank = leading_count(text_of(lookup, names.rank));
    const std::optional<int> ranks = leading_count(text_of(lookup, names.ranks));
    const std::optional<int> local_rank = leading_count(text_of(lookup, names.local_rank));
    if (rank && ranks && local_rank) {
      return job_place{*rank, *ranks, *local_rank};
    }
  }
  return std::nullopt;
}

int read_local_ranks(const environment& lookup) {
  const int node = leading_count(text_of(lookup, "SLURM_NODEID")).value_or(0);
  for (const launcher_variables& names : launchers) {
    if (const int ranks = count_on_node(text_of(lookup, names.local_ranks), node).value_or(0);
        ranks > 0) {
      return ranks;
    }
  }
  return 1;
}

}  // namespace ferry::detail
