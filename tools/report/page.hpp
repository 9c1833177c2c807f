#pragma once

#include "report/verdict.hpp"

#include <span>
#include <string>

namespace ferry::tools {

/// One page of HTML that needs no network and no script.
[[nodiscard]] std::string report_page(std::span<const result_file> files,
                                      const cluster_view& cluster, const verdict& reached);

}  // namespace ferry::tools
