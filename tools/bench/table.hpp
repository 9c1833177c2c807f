#pragma once

#include "bench/result.hpp"

#include <span>
#include <string>
#include <vector>

namespace ferry::tools {

/// Prints rows under a title that names the hardware. The first column is aligned left.
void print_table(const std::string& title, const std::vector<std::vector<std::string>>& rows);

/// Three significant digits, without an exponent.
[[nodiscard]] std::string format_figure(double value);

/// Races with the same cases, a row each: every case's figure, then how many times as fast as
/// each other case the last one is.
class comparison {
 public:
  void add(const std::string& label, std::span<const result> race);
  void print(const std::string& title) const;

 private:
  std::vector<std::vector<std::string>> rows_;
  std::vector<std::string> skipped_;
  std::string unit_;
};

}  // namespace ferry::tools
