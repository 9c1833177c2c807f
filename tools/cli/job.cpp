#include "cli/job.hpp"

#include "backend/context.hpp"
#include "cli/commands.hpp"

#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>

namespace ferry::tools {
namespace {

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  int value = -1;
  if (text != nullptr) {
    std::from_chars(text, text + std::strlen(text), value);
  }
  return value < 0 ? std::nullopt : std::optional(value);
}

}  // namespace

std::optional<job_place> place_in_job() {
  // Slurm's come last, since the other launchers run inside its jobs. A batch script has no step.
  constexpr std::array<std::array<const char*, 3>, 5> launchers{{
      {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
      {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
  }};
  for (const auto& names : launchers) {
    const std::optional<int> rank = number_in(names[0]);
    const std::optional<int> ranks = number_in(names[1]);
    const std::optional<int> local_rank = number_in(names[2]);
    if (rank && ranks && local_rank) {
      return job_place{*rank, *ranks, *local_rank};
    }
  }
  return std::nullopt;
}

int chosen_device(std::optional<int> asked) {
  const int count = detail::active_backend().device_count();
  const int device = asked.value_or(place_in_job().value_or(job_place{}).local_rank % count);
  as_usage([device] { detail::require_device(device); });
  return device;
}

}  // namespace ferry::tools
