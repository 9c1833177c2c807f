#pragma once

#include "bench/result.hpp"

#include <filesystem>
#include <span>

namespace ferry::tools {

/// Replaces `path` in one step, so that a failure leaves an earlier file whole.
void write_report(const std::filesystem::path& path, int device, std::span<const result> results);

}  // namespace ferry::tools
