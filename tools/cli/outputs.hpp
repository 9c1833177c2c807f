#pragma once

#include "cli/commands.hpp"
#include "results/result_file.hpp"

#include <optional>
#include <span>
#include <string>

namespace ferry::tools {

using optional_path = std::optional<std::string>;

/// Checks, before any work is done, that each path can be written and is not also an input or
/// another output.
void require_outputs(std::span<const optional_path> paths,
                     std::span<const std::string> inputs = {});

/// Fills in `{host}` and `{rank}`.
///
/// @throws usage_error if several ranks would write one file, or for any other field.
[[nodiscard]] optional_path path_of_this_rank(const optional_path& pattern);

/// Fills in each path with `path_of_this_rank`, and checks them with `require_outputs`.
[[nodiscard]] output_paths prepare_outputs(const output_paths& patterns);

void write_outputs(const output_paths& paths, result_file results);

}  // namespace ferry::tools
