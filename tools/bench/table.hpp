#pragma once

#include "bench/result.hpp"
#include "results/figures.hpp"

#include <span>
#include <string>
#include <vector>

namespace ferry::tools {

/// Prints rows under a title that names the hardware.
void print_table(const std::string& title, const text_table& rows, std::size_t left_columns = 1);

/// The figure with its spread.
[[nodiscard]] std::string format_result(const result& measured);

/// Races with the same cases, a row each: every case's figure, then how many times as fast as
/// each other case the last one is.
class comparison {
 public:
  void add(const std::string& label, std::span<const result> race);
  void print(const std::string& title) const;

 private:
  text_table rows_;
  std::vector<std::string> skipped_;
  std::string unit_;
};

}  // namespace ferry::tools
