#pragma once

#include "doctor/facts.hpp"
#include "results/result_file.hpp"

#include <span>

namespace ferry::tools {

/// Measures the host and `devices`, adds the rows and the diagnosis to `file`, and prints it.
/// `machine` has what the caller knows already.
void examine(std::span<const int> devices, machine_facts machine, result_file& file);

}  // namespace ferry::tools
