#pragma once

#include "doctor/facts.hpp"
#include "results/result_file.hpp"

namespace ferry::tools {

/// Returns every reading beside its expected value, and the findings with the costliest first. A
/// rule whose facts are unknown finds nothing.
[[nodiscard]] diagnosis diagnose(const machine_facts& machine);

}  // namespace ferry::tools
