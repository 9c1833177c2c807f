#pragma once

#include "results/result_file.hpp"

#include <span>
#include <string>

// Each gives a piece of the page, or nothing if the rows have nothing for it.
namespace ferry::tools {

[[nodiscard]] std::string hierarchy_picture(std::span<const row> rows);
[[nodiscard]] std::string speed_against_size(std::span<const row> rows);
[[nodiscard]] std::string latency_against_size(std::span<const row> rows);

}  // namespace ferry::tools
