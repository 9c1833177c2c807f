#include "bench/result.hpp"

#include <algorithm>

namespace ferry::tools {

double result::median_sample() const {
  std::vector<double> sorted = samples;
  std::ranges::sort(sorted);
  return (sorted[sorted.size() / 2] + sorted[(sorted.size() - 1) / 2]) / 2;
}

spread result::figures() const {
  const auto figure = [this](double sample) {
    return work.scale.is_rate ? work.scale.amount / sample : work.scale.amount * sample;
  };
  const double first = figure(std::ranges::min(samples));
  const double last = figure(std::ranges::max(samples));
  return {figure(median_sample()), std::min(first, last), std::max(first, last)};
}

}  // namespace ferry::tools
