#pragma once

#include "results/result_file.hpp"

#include <filesystem>
#include <optional>

namespace ferry::tools {

/// Adds the calls of every recording in `folder` to `run`, and writes their timeline in the Trace
/// Event Format, which Perfetto opens. It holds one recording at a time.
void collect(const std::filesystem::path& folder, const std::optional<std::string>& timeline_path,
             traced_run& run);

}  // namespace ferry::tools
