#pragma once

#include "system/launcher.hpp"

#include <optional>

namespace ferry::tools {

using detail::job_place;

/// This process's place in a job, if a launcher such as mpirun, srun or torchrun started it.
[[nodiscard]] std::optional<job_place> place_in_job();

/// The GPU that was asked for, or else this rank's own.
///
/// @throws usage_error if it does not exist.
[[nodiscard]] int chosen_device(std::optional<int> asked = std::nullopt);

}  // namespace ferry::tools
