#include "cli/job.hpp"

#include "bench/machine.hpp"
#include "results/csv.hpp"
#include "results/json_io.hpp"
#include "results/text_file.hpp"
#include "system/atomic_file.hpp"
#include "system/settings.hpp"

#include <fmt/core.h>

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

/// Returns whether the text had the field.
bool fill_in(std::string& text, std::string_view field, const std::string& value) {
  const bool had = text.find(field) != std::string::npos;
  for (std::size_t at = 0; (at = text.find(field, at)) != std::string::npos; at += value.size()) {
    text.replace(at, field.size(), value);
  }
  return had;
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

std::optional<std::string> prepare_output(const std::optional<std::string>& pattern) {
  if (!pattern) {
    return std::nullopt;
  }
  const job_place place = place_in_job().value_or(job_place{0, 1, 0});
  std::string path = *pattern;
  const bool by_rank = fill_in(path, "{rank}", std::to_string(place.rank));
  const bool by_host = fill_in(path, "{host}", host_name());
  if (place.ranks > 1 && !by_rank && (!by_host || detail::current_settings().local_ranks > 1)) {
    throw usage_error(fmt::format(
        "ferry: several of the {} ranks would write '{}'; put {{rank}} in the name, as in "
        "'out/{{host}}-{{rank}}.json'",
        place.ranks, path));
  }
  detail::atomic_file::require_writable(path);
  return path;
}

output_paths prepare_outputs(const output_paths& patterns) {
  return {prepare_output(patterns.json), prepare_output(patterns.csv)};
}

void write_outputs(const output_paths& paths, result_file results) {
  if (const std::optional<job_place> place = place_in_job()) {
    results.machine.rank = place->rank;
  }
  if (paths.json) {
    write_text(*paths.json, to_json(results));
  }
  if (paths.csv) {
    write_text(*paths.csv, to_csv({&results, 1}));
  }
}

}  // namespace ferry::tools
