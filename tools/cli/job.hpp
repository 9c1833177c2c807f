#pragma once

#include "cli/commands.hpp"
#include "results/result_file.hpp"

#include <optional>
#include <string>

namespace ferry::tools {

/// This process's place in a job of mpirun, srun or torchrun.
struct job_place {
  int rank, ranks, local_rank;
};

[[nodiscard]] std::optional<job_place> place_in_job();

/// Fills in `{host}` and `{rank}`, and checks that the file can be written.
///
/// @throws usage_error if several ranks would write one file.
[[nodiscard]] std::optional<std::string> prepare_output(const std::optional<std::string>& pattern);
[[nodiscard]] output_paths prepare_outputs(const output_paths& patterns);

void write_outputs(const output_paths& paths, result_file results);

}  // namespace ferry::tools
