#pragma once

#include "results/result_file.hpp"

#include <span>
#include <string>
#include <string_view>

namespace ferry::tools {

/// A cell that stays text in a spreadsheet, which would run one that starts like a formula.
[[nodiscard]] std::string csv_text(std::string_view text);

/// A line for each result, with its machine.
[[nodiscard]] std::string to_csv(std::span<const result_file> files);

}  // namespace ferry::tools
