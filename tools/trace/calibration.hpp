#pragma once

#include "results/result_file.hpp"

#include <vector>

namespace ferry::tools {

/// Times ferry's own copies on `gpu`, from the smallest size up, to estimate what they would save.
[[nodiscard]] std::vector<row> calibrate(int gpu);

}  // namespace ferry::tools
