#pragma once

#include "results/result_file.hpp"

#include <cstddef>
#include <string>
#include <vector>

namespace ferry::tools {

/// How a sample becomes a figure: `amount / sample` for a rate, otherwise `amount * sample`.
struct figure_scale {
  std::string unit;
  double amount = 1;
  bool is_rate = false;

  [[nodiscard]] double figure(double sample) const {
    return is_rate ? amount / sample : amount * sample;
  }

  [[nodiscard]] static figure_scale bandwidth(std::size_t bytes) {
    return {"GB/s", static_cast<double>(bytes) / 1e9, true};
  }
  [[nodiscard]] static figure_scale microseconds() { return {"us", 1e6}; }
};

/// The work that all the cases of one comparison perform.
struct workload {
  std::string variant;
  /// "up", "down", "both", "device" or "none".
  std::string direction;
  std::size_t bytes = 0;
  figure_scale scale = figure_scale::bandwidth(bytes);
};

struct result {
  std::string suite;
  std::string name;
  workload work;
  /// The samples, which are seconds for a timed case.
  std::vector<double> samples = {};
  bool verified = false;
  /// Why the case did not run, if it did not.
  std::string skipped = {};

  [[nodiscard]] double median_sample() const;
  [[nodiscard]] double figure() const { return work.scale.figure(median_sample()); }
  [[nodiscard]] row as_row() const;
};

}  // namespace ferry::tools
