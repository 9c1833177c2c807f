#pragma once

#include "results/result_file.hpp"

#include <optional>
#include <span>

namespace ferry::tools {

/// Measures the host and `devices`, adds the rows and the diagnosis to `file`, and prints it.
void examine(std::span<const int> devices, std::optional<int> expected_gpus, result_file& file);

}  // namespace ferry::tools
