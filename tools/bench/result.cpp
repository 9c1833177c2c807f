#include "bench/result.hpp"

#include <algorithm>

namespace ferry::tools {
namespace {

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double place = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  const double above = values[std::min(below + 1, values.size() - 1)];
  return values[below] + (above - values[below]) * (place - static_cast<double>(below));
}

}  // namespace

double result::median_sample() const { return quantile(samples, 0.5); }

row result::as_row() const {
  row made{suite, name, work.variant, work.direction, work.bytes};
  if (!skipped.empty()) {
    made.skipped = skipped;
    return made;
  }
  const double first = work.scale.figure(std::ranges::min(samples));
  const double last = work.scale.figure(std::ranges::max(samples));
  made.unit = work.scale.unit;
  made.median = figure();
  made.min = std::min(first, last);
  made.max = std::max(first, last);
  made.samples = samples.size();
  made.verified = verified;
  if (samples.size() > 1 && median_sample() > 0) {
    constexpr double noisy_from = 0.1;
    const double spread = (quantile(samples, 0.75) - quantile(samples, 0.25)) / median_sample();
    made.spread = spread;
    made.noisy = spread >= noisy_from;
  }
  return made;
}

}  // namespace ferry::tools
