#pragma once

#include "results/result_file.hpp"

#include <filesystem>
#include <string>
#include <string_view>

namespace ferry::tools {

/// Fields that this release does not know are passed over.
///
/// @throws file_error, naming the file and the cause.
[[nodiscard]] result_file read_results(const std::filesystem::path& path);

[[nodiscard]] std::string to_json(const result_file& contents);

/// With its quotes. Bytes that are not UTF-8 are replaced.
[[nodiscard]] std::string json_string(std::string_view text);

}  // namespace ferry::tools
