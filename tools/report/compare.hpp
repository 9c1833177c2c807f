#pragma once

#include "results/result_file.hpp"

#include <optional>
#include <string>
#include <vector>

namespace ferry::tools {

struct change {
  enum class kind : unsigned char { worse, better, changed, wrong, skipped, gone };

  kind is;
  /// Null for wrong bytes that have no earlier figure.
  const row* before;
  /// Null if it is skipped or gone.
  const row* after;
};

struct comparison_of_runs {
  /// The largest first. They point into the two files.
  std::vector<change> changes;
  /// The serious findings that only the later file has.
  std::vector<const finding*> faults;
  std::size_t compared = 0;

  [[nodiscard]] bool has_regression() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string csv() const;
};

/// The rows that moved by more than both runs' noise, and by more than `threshold` of the figure.
///
/// @throws error if one file is a CPU's and the other a GPU's, or they have no row in common.
[[nodiscard]] comparison_of_runs compare(const result_file& before, const result_file& after,
                                         double threshold);

}  // namespace ferry::tools
