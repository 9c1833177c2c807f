#include "report/verdict.hpp"

#include "results/figures.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

namespace ferry::tools {
namespace {

using level = verdict::level;

class verdict_builder {
 public:
  void add(level is, std::string point) {
    worst_ = std::max(worst_, is);
    points_.emplace(is, std::move(point));
  }

  /// One point for each kind of finding, however many nodes have it.
  void add_findings(std::span<const result_file> files) {
    struct shared {
      const finding* first;
      std::vector<std::string> where;
    };
    std::vector<shared> kinds;
    for (const result_file& file : files) {
      if (!file.doctor) {
        continue;
      }
      for (const finding& each : file.doctor->findings) {
        const auto known = std::ranges::find_if(kinds, [&](const shared& kind) {
          return kind.first->id == each.id && kind.first->serious == each.serious;
        });
        (known == kinds.end() ? kinds.emplace_back(shared{&each, {}}) : *known)
            .where.push_back(node_name(file) + (each.subject == "host" ? "" : ", " + each.subject));
      }
    }
    for (const auto& [first, where] : kinds) {
      add(first->serious ? level::serious : level::warning,
          fmt::format("{} on {}. {}{} {}", first->id, fmt::join(where, "; "),
                      where.size() > 1 ? "On the first: " : "", first->evidence, first->remedy));
    }
  }

  void add_file(const result_file& file) {
    for (const row& each : file.results) {
      if (each.wrong()) {
        add(level::serious, fmt::format("Wrong bytes on {}: {}.", node_name(file), label_of(each)));
      }
    }
    if (file.unoptimised()) {
      add(level::unchecked,
          fmt::format("{} comes from a Debug build, which understates ferry.", file.path));
    }
    if (file.trace && !file.trace->findings.empty()) {
      const waste& first = file.trace->findings.front();
      add(level::unchecked,
          fmt::format("{} loses most to {}: {} of its {}.", file.trace->command, first.id,
                      format_seconds(first.seconds), format_seconds(file.trace->seconds)));
    }
  }

  [[nodiscard]] verdict finish(bool all_checked) {
    verdict reached;
    reached.is = all_checked ? std::max(worst_, level::healthy) : worst_;
    switch (reached.is) {
      case level::serious: reached.headline = "Not healthy"; break;
      case level::warning: reached.headline = "Working, but slower than it could be"; break;
      case level::healthy: reached.headline = "Healthy"; break;
      case level::unchecked: reached.headline = "Measured, but not checked for health"; break;
    }
    if (!all_checked) {
      add(level::unchecked, "For a health check, add a file from ferry doctor or ferry bench all.");
    }
    for (const auto& [is, point] : points_) {
      reached.points.push_back(point);
    }
    return reached;
  }

 private:
  level worst_ = level::unchecked;
  std::multimap<level, std::string, std::greater<>> points_;
};

}  // namespace

verdict reach_verdict(std::span<const result_file> files, const cluster_view& cluster) {
  verdict_builder all;
  if (!cluster.missing.empty()) {
    all.add(level::serious, fmt::format("Missing: {}.", fmt::join(cluster.missing, ", ")));
  }
  all.add_findings(files);
  for (const slow_node& node : cluster.slow) {
    all.add(level::warning, fmt::format("Slow: {}, in {} row(s). At worst, {}.", node.name,
                                        node.slow_rows, node.evidence));
  }
  std::map<std::string, bool> checked;
  for (const result_file& file : files) {
    all.add_file(file);
    checked[file.machine.host] |= file.doctor.has_value();
  }
  if (const auto on_cpu = std::ranges::count_if(files, &result_file::on_cpu); on_cpu > 0) {
    all.add(level::unchecked, fmt::format("{} of {} file(s) come from the {}.", on_cpu,
                                          files.size(), cpu_figures_note));
  }
  return all.finish(std::ranges::all_of(checked, [](const auto& host) { return host.second; }));
}

}  // namespace ferry::tools
