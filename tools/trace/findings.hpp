#pragma once

#include "results/result_file.hpp"

#include <span>
#include <vector>

namespace ferry::tools {

/// What a trace's calls cost, the costliest first. `rates` are the rows of `calibrate`.
[[nodiscard]] std::vector<waste> find_waste(std::span<const call_group> calls,
                                            std::span<const row> rates);

/// Whether `find_waste` would use the rates.
[[nodiscard]] bool needs_rates(std::span<const call_group> calls);

}  // namespace ferry::tools
