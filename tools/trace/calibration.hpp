#pragma once

#include "results/result_file.hpp"

#include <vector>

namespace ferry::tools {

/// What ferry's copies take on `gpu`, by rising size.
[[nodiscard]] std::vector<row> calibrate(int gpu);

}  // namespace ferry::tools
