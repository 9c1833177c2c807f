#pragma once

#include "results/result_file.hpp"

#include <span>
#include <string>

namespace ferry::tools {

/// What `ferry bench` shows on the host back end in place of its tables: which cases gave the right
/// bytes, and how to measure a GPU. It holds no timing. There, CUDA's calls and ferry's are both
/// simulated, so comparing them would say nothing about either.
[[nodiscard]] std::string format_verification(std::span<const row> rows);

}  // namespace ferry::tools
