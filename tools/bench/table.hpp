#pragma once

#include "bench/result.hpp"
#include "results/figures.hpp"

#include <span>
#include <string>
#include <vector>

namespace ferry::tools {

/// Prints rows under a title that names the hardware. On the host back end it prints nothing,
/// since `format_verification` takes the place of every table.
void print_table(const std::string& title, const text_table& rows, std::size_t left_columns = 1);

/// The figure with its spread.
[[nodiscard]] std::string format_result(const result& measured);

/// A table with one row for each workload, all measured with the same cases. A row shows every
/// case's figure, and then the speed-up of the last case over each of the others.
class comparison {
 public:
  void add(const std::string& label, std::span<const result> results);
  void print(const std::string& title) const;

 private:
  text_table rows_;
  std::vector<std::string> skipped_;
  std::string unit_;
};

}  // namespace ferry::tools
