#include "report/cluster.hpp"

#include "report/host_list.hpp"
#include "results/figures.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

namespace ferry::tools {
namespace {

constexpr double lagging_share = 0.85;

struct entry {
  std::string node;
  const row* measured;
};

std::string model_of(const result_file& file, const row& measured) {
  return file.on_cpu() ? "CPU, on the host back end" : file.gpu_of(measured);
}

void note_if_slow(const entry& each, const fleet_row& all, std::map<std::string, slow_node>& slow) {
  const double figure = each.measured->figure();
  if (each.measured->max.value_or(figure) >= lagging_share * all.median || all.median == 0) {
    return;
  }
  slow_node& node = slow.try_emplace(each.node, slow_node{each.node, 0, 1, ""}).first->second;
  ++node.slow_rows;
  if (figure / all.median < node.share_of_median) {
    node.share_of_median = figure / all.median;
    node.evidence = fmt::format("{} is {} {}, against a median of {}", all.label,
                                format_figure(figure), all.unit, format_figure(all.median));
  }
}

std::vector<std::string> missing_from(std::span<const result_file> files,
                                      std::span<const std::string> expected_hosts) {
  std::set<std::string> seen;
  for (const result_file& file : files) {
    seen.insert(short_host_name(file.machine.host));
  }
  std::vector<std::string> missing;
  std::ranges::copy_if(expected_hosts, std::back_inserter(missing), [&](const std::string& host) {
    return seen.insert(short_host_name(host)).second;
  });
  return missing;
}

}  // namespace

std::string node_name(const result_file& file) {
  const std::string& host = file.machine.host.empty() ? file.path : file.machine.host;
  return file.machine.rank ? fmt::format("{}, rank {}", host, *file.machine.rank) : host;
}

cluster_view survey_cluster(std::span<const result_file> files,
                            std::span<const std::string> expected_hosts) {
  std::map<std::pair<std::string, decltype(row().key())>, std::vector<entry>> alike;
  for (const result_file& file : files) {
    for (const row& each : file.results) {
      if (each.comparable() && better_for(each.unit_name()) == better::higher) {
        const std::optional<std::size_t> device = each.device ? each.device : file.machine.device;
        alike[{model_of(file, each), each.key()}].push_back(
            {node_name(file) + (device ? fmt::format(", GPU {}", *device) : ""), &each});
      }
    }
  }
  cluster_view view{.rows = {}, .slow = {}, .missing = missing_from(files, expected_hosts)};
  std::map<std::string, slow_node> slow;
  for (auto& [key, entries] : alike) {
    const auto elsewhere = [&first = entries.front()](const entry& each) {
      return each.node != first.node;
    };
    if (std::ranges::none_of(entries, elsewhere)) {
      continue;
    }
    const auto figure = [](const entry& each) { return each.measured->figure(); };
    std::ranges::sort(entries, {}, figure);
    const row& first = *entries.front().measured;
    // The upper median, so that the slow one of a pair stands out too.
    view.rows.push_back({key.first, label_of(first), first.unit_name(), entries.size(),
                         first.figure(), figure(entries[entries.size() / 2]),
                         figure(entries.back()), entries.front().node});
    for (const entry& each : entries) {
      note_if_slow(each, view.rows.back(), slow);
    }
  }
  for (const auto& [name, node] : slow) {
    view.slow.push_back(node);
  }
  std::ranges::stable_sort(view.slow, {}, &slow_node::share_of_median);
  return view;
}

}  // namespace ferry::tools
