#pragma once

#include "system/topology.hpp"

#include <vector>

namespace ferry::detail {

/// The places (sets of CPUs) to which the program's OpenMP runtimes bind their threads. A runtime
/// makes them from the CPUs that the process had before any binding. Empty unless the environment
/// asks for binding and a runtime is loaded; ferry itself links none.
[[nodiscard]] std::vector<cpu_list> openmp_places();

}  // namespace ferry::detail
