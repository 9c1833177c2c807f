#pragma once

#include "io/input_file.hpp"

#include <filesystem>
#include <string>
#include <string_view>

namespace ferry::tools {

/// As UTF-8 without a byte order mark, also where an editor saved it as UTF-16.
///
/// @throws file_error past 64 MiB.
[[nodiscard]] std::string read_text(const detail::input_file& source);

/// Replaces `path` in one step, so that a failure leaves an earlier file whole.
void write_text(const std::filesystem::path& path, std::string_view text);

}  // namespace ferry::tools
