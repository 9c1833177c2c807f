#pragma once

#include <optional>

namespace ferry::tools {

/// This process's place in a job of mpirun, srun or torchrun.
struct job_place {
  int rank, ranks, local_rank;
};

[[nodiscard]] std::optional<job_place> place_in_job();

/// The GPU that was asked for, or else this rank's own.
///
/// @throws usage_error if it does not exist.
[[nodiscard]] int chosen_device(std::optional<int> asked = std::nullopt);

}  // namespace ferry::tools
