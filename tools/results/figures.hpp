#pragma once

#include "results/result_file.hpp"

#include <span>
#include <string>
#include <vector>

// How rows are read and shown, alike on a terminal and on the page.
namespace ferry::tools {

using text_table = std::vector<std::vector<std::string>>;

/// Three significant digits, without an exponent.
[[nodiscard]] std::string format_figure(double value);
[[nodiscard]] std::string format_seconds(double seconds);

/// As "52.1 ±1%", followed by "~" if it is noisy; "-" if skipped, and "WRONG" for wrong bytes.
[[nodiscard]] std::string format_with_spread(const row& measured);

/// As "copy: ferry, cold, up, 128 MiB".
[[nodiscard]] std::string label_of(const row& measured);

/// The left columns are aligned left, and the others right. Control characters are replaced, so
/// that names from a file cannot drive the terminal.
[[nodiscard]] std::string format_table(const text_table& rows, std::size_t left_columns = 1);
[[nodiscard]] std::string printable(std::string text);

enum class better : unsigned char { higher, lower, neither };
[[nodiscard]] better better_for(const std::string& unit);

/// The working sets after which a pointer chase's latency begins to climb: the caches' sizes.
[[nodiscard]] std::vector<std::size_t> latency_steps(std::span<const row> rows);

}  // namespace ferry::tools
