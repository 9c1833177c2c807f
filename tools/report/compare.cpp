#include "report/compare.hpp"

#include "results/csv.hpp"
#include "results/figures.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <set>

namespace ferry::tools {
namespace {

using kind = change::kind;

/// As a share of the figure.
double noise_of(const row& measured) {
  constexpr double of_one_sample = 0.1;
  constexpr std::size_t fewest_for_quartiles = 5;
  const std::size_t samples = measured.samples.value_or(1);
  if (samples <= 1 || measured.figure() == 0) {
    return of_one_sample;
  }
  const double range = measured.max.value_or(0) - measured.min.value_or(0);
  return measured.spread && samples >= fewest_for_quartiles ? *measured.spread
                                                            : range / measured.figure();
}

double ratio_of(const row& before, const row& after) {
  return before.figure() == after.figure() ? 1 : after.figure() / before.figure();
}

std::optional<kind> judge(const row& before, const row& after, double threshold) {
  const double ratio = ratio_of(before, after);
  // Taken both ways up, so that a noisy pair can still be told apart, whichever is the larger.
  const double factor = std::max(ratio, 1 / ratio);
  if (std::abs(ratio - 1) <= threshold || factor - 1 <= noise_of(before) + noise_of(after)) {
    return std::nullopt;
  }
  const better way = better_for(before.unit_name());
  if (way == better::neither) {
    return kind::changed;
  }
  return (ratio > 1) == (way == better::higher) ? kind::better : kind::worse;
}

double size_of(const change& each) {
  if (each.after == nullptr || each.is == kind::wrong) {
    return each.after == nullptr ? 0 : std::numeric_limits<double>::infinity();
  }
  return std::abs(std::log(ratio_of(*each.before, *each.after)));
}

const char* name_of(kind is) {
  return std::array{"worse", "better", "changed", "wrong bytes", "skipped", "not measured"}.at(
      static_cast<std::size_t>(is));
}

std::string label_with_gpu(const row& measured) {
  return label_of(measured) + (measured.device ? fmt::format(", GPU {}", *measured.device) : "");
}

const row& subject_of(const change& each) {
  return each.before != nullptr ? *each.before : *each.after;
}

bool has_serious(const result_file& file, const finding& wanted) {
  return file.doctor && std::ranges::any_of(file.doctor->findings, [&](const finding& each) {
           return each.serious && each.id == wanted.id && each.subject == wanted.subject;
         });
}

std::vector<const finding*> new_faults(const result_file& before, const result_file& after) {
  std::vector<const finding*> faults;
  if (after.doctor) {
    for (const finding& each : after.doctor->findings) {
      if (each.serious && !has_serious(before, each)) {
        faults.push_back(&each);
      }
    }
  }
  return faults;
}

}  // namespace

comparison_of_runs compare(const result_file& before, const result_file& after, double threshold) {
  if (before.on_cpu() != after.on_cpu()) {
    throw error(fmt::format(
        "ferry compare: '{}' has a CPU's figures and '{}' a GPU's; compare runs of one back end",
        (before.on_cpu() ? before : after).path, (before.on_cpu() ? after : before).path));
  }
  // Two files about one GPU each may be about different ones.
  const auto place_of = [by_gpu = before.gpus || after.gpus](const row& each,
                                                             const result_file& file) {
    return std::pair(each.key(), by_gpu && !each.device ? file.machine.device : each.device);
  };
  std::map<decltype(place_of(row(), before)), const row*> earlier;
  for (const row& each : before.results) {
    if (each.comparable()) {
      earlier.emplace(place_of(each, before), &each);
    }
  }
  comparison_of_runs found{.changes = {}, .faults = new_faults(before, after)};
  std::set<std::string> skipped;
  for (const row& each : after.results) {
    const auto match = earlier.extract(place_of(each, after));
    const row* was = match ? match.mapped() : nullptr;
    if (each.skipped) {
      skipped.insert(label_of(each));
    } else if (each.wrong()) {
      found.changes.push_back({kind::wrong, was, &each});
    } else if (const std::optional<kind> is =
                   was != nullptr ? judge(*was, each, threshold) : std::nullopt) {
      found.changes.push_back({*is, was, &each});
    }
    found.compared += was != nullptr || each.wrong() ? 1 : 0;
  }
  for (const auto& [place, was] : earlier) {
    found.changes.push_back(
        {skipped.contains(label_of(*was)) ? kind::skipped : kind::gone, was, nullptr});
  }
  if (found.compared == 0 && !found.has_regression()) {
    throw error(fmt::format(
        "ferry compare: '{}' and '{}' have no measurement in common; run the same suite with the "
        "same --size",
        before.path, after.path));
  }
  std::ranges::stable_sort(found.changes, std::greater(), size_of);
  return found;
}

bool comparison_of_runs::has_regression() const {
  return !faults.empty() || std::ranges::any_of(changes, [](const change& each) {
    return each.is == kind::worse || each.is == kind::wrong || each.is == kind::skipped;
  });
}

std::string comparison_of_runs::text() const {
  text_table rows{{"", "", "before", "after", "unit", "change"}};
  std::size_t moved = 0;
  for (const change& each : changes) {
    const bool has_figure = each.after != nullptr && each.after->sound();
    moved += each.after == nullptr ? 0 : 1;
    rows.push_back(
        {name_of(each.is), label_with_gpu(subject_of(each)),
         each.before != nullptr ? format_with_spread(*each.before) : "-",
         has_figure ? format_with_spread(*each.after) : "-", subject_of(each).unit_name(),
         has_figure ? fmt::format("{:+.0f}%", 100 * (ratio_of(*each.before, *each.after) - 1))
                    : "-"});
  }
  std::string shown = fmt::format("{} of {} rows changed beyond the noise.\n{}", moved, compared,
                                  changes.empty() ? "" : format_table(rows, 2));
  for (const finding* each : faults) {
    shown += printable(fmt::format("New and serious: {} ({}). {}", each->id, each->subject,
                                   each->evidence)) +
             "\n";
  }
  return shown;
}

std::string comparison_of_runs::csv() const {
  std::string lines = "verdict,measurement,unit,before,after\r\n";
  for (const change& each : changes) {
    const bool has_figure = each.after != nullptr && each.after->sound();
    lines += fmt::format("{},{},{},{},{}\r\n", name_of(each.is),
                         csv_text(label_with_gpu(subject_of(each))),
                         csv_text(subject_of(each).unit_name()),
                         each.before != nullptr ? fmt::format("{}", each.before->figure()) : "",
                         has_figure ? fmt::format("{}", each.after->figure()) : "");
  }
  return lines;
}

}  // namespace ferry::tools
