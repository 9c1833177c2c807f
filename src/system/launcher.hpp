#pragma once

#include "system/settings.hpp"

#include <optional>

// What torchrun, DeepSpeed, Horovod, MPI and Slurm tell a process about its job. The variables are
// theirs and not ferry's, so a bad value is ignored rather than refused.
namespace ferry::detail {

struct job_place {
  int rank, ranks, local_rank;
};

/// Empty if no launcher started this process.
[[nodiscard]] std::optional<job_place> read_job_place(const environment& lookup);

/// How many of the job's processes run on this machine; 1 if no launcher says.
[[nodiscard]] int read_local_ranks(const environment& lookup);

}  // namespace ferry::detail
