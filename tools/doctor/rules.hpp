#pragma once

#include "doctor/facts.hpp"
#include "results/result_file.hpp"

namespace ferry::tools {

/// Every reading beside what it should be, and the findings, the costliest first. A rule whose
/// facts are unknown finds nothing.
[[nodiscard]] diagnosis diagnose(const machine_facts& machine);

}  // namespace ferry::tools
