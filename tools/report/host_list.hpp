#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::tools {

/// Names between commas or spaces, with Slurm's ranges: "login,node[01-04,7]".
///
/// @throws invalid_argument for a range that makes no sense.
[[nodiscard]] std::vector<std::string> parse_hosts(std::string_view list);

/// The same from a file, which may have comments and MPI's slot counts.
[[nodiscard]] std::vector<std::string> read_hosts(const std::filesystem::path& path);

/// In lower case and without its domain, as lists and machines seldom agree on either.
[[nodiscard]] std::string short_host_name(std::string name);

}  // namespace ferry::tools
