// ferry report and ferry compare.
#include "cli/outputs.hpp"
#include "report/compare.hpp"
#include "report/host_list.hpp"
#include "report/page.hpp"
#include "results/csv.hpp"
#include "results/figures.hpp"
#include "results/json_io.hpp"
#include "results/text_file.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace ferry::tools {
namespace {

std::vector<std::string> expected_hosts(const report_arguments& arguments) {
  return as_usage([&] {
    std::vector<std::string> hosts = parse_hosts(arguments.hosts.value_or(""));
    if (arguments.hosts && hosts.empty()) {
      throw usage_error("ferry report: --hosts names no host; give a list, such as node[01-16]");
    }
    if (arguments.hostfile) {
      std::ranges::move(read_hosts(*arguments.hostfile), std::back_inserter(hosts));
    }
    return hosts;
  });
}

}  // namespace

int report_command(const report_arguments& arguments) {
  require_outputs(std::array{arguments.page, arguments.csv}, arguments.files);
  const std::vector<std::string> hosts = expected_hosts(arguments);
  std::vector<result_file> files;
  std::ranges::transform(arguments.files, std::back_inserter(files), read_results);
  const cluster_view cluster = survey_cluster(files, hosts);
  const verdict reached = reach_verdict(files, cluster);
  if (arguments.page) {
    write_text(*arguments.page, report_page(files, cluster, reached));
  }
  if (arguments.csv) {
    write_text(*arguments.csv, to_csv(files));
  }
  fmt::print("{}\n", reached.headline);
  for (const std::string& point : reached.points) {
    fmt::print("- {}\n", printable(point));
  }
  return 0;
}

int compare_command(const compare_arguments& arguments) {
  require_outputs({&arguments.csv, 1}, std::array{arguments.before, arguments.after});
  const result_file before = read_results(arguments.before);
  const result_file after = read_results(arguments.after);
  const comparison_of_runs found = compare(before, after, arguments.threshold_percent / 100);
  if (arguments.csv) {
    write_text(*arguments.csv, found.csv());
  }
  const auto hardware = [](const result_file& file) {
    return (file.on_cpu() ? std::string(cpu_figures_note) : printable(file.machine.gpu)) +
           (file.unoptimised() ? printable(", " + file.build + " build") : "");
  };
  fmt::print("Before: {} ({})\nAfter:  {} ({})\n{}", before.path, hardware(before), after.path,
             hardware(after), found.text());
  return arguments.fail_on_regression && found.has_regression() ? exit_failure : 0;
}

}  // namespace ferry::tools
