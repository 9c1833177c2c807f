#pragma once

#include "report/cluster.hpp"

#include <span>
#include <string>
#include <vector>

namespace ferry::tools {

struct verdict {
  enum class level : unsigned char { unchecked, healthy, warning, serious };

  level is = level::unchecked;
  std::string headline;
  /// The serious ones first.
  std::vector<std::string> points;
};

[[nodiscard]] verdict reach_verdict(std::span<const result_file> files,
                                    const cluster_view& cluster);

}  // namespace ferry::tools
