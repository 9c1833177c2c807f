#include "report/page.hpp"

#include "report/charts.hpp"
#include "report/html.hpp"
#include "report/page_style.hpp"
#include "system/byte_size.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace ferry::tools {
namespace {

using detail::format_byte_size;

/// A cluster's other files appear in its table and verdict alone.
constexpr std::size_t most_files_in_full = 8;

std::string folded(std::string_view title, const std::string& html) {
  return fmt::format("<details><summary>{}</summary>{}</details>\n", escaped(title), html);
}

std::string verdict_part(const verdict& reached) {
  constexpr std::array styles{"unchecked", "healthy", "warning", "serious"};
  std::string points;
  for (const std::string& point : reached.points) {
    points += "<li>" + escaped(point) + "</li>\n";
  }
  return fmt::format("<header class=\"{}\"><h1>{}</h1>{}</header>\n",
                     styles.at(static_cast<std::size_t>(reached.is)), escaped(reached.headline),
                     points.empty() ? "" : "<ul>" + points + "</ul>");
}

std::string cluster_part(const cluster_view& cluster, std::size_t files) {
  if (cluster.rows.empty()) {
    return "";
  }
  text_table rows{
      {"Measurement", "Hardware", "Slowest node", "Nodes", "Slowest", "Median", "Fastest", "Unit"}};
  for (const fleet_row& each : cluster.rows) {
    rows.push_back({each.label, each.model, each.slowest_node, std::to_string(each.nodes),
                    format_figure(each.slowest), format_figure(each.median),
                    format_figure(each.fastest), each.unit});
  }
  return fmt::format("<h2>All {} file(s)</h2>{}", files,
                     folded("Every rate, across the nodes", html_table(rows, 3)));
}

std::string identity_part(const result_file& file) {
  const machine_identity& machine = file.machine;
  std::string facts;
  for (const std::string& fact :
       {machine.gpu, machine.link, machine.driver.empty() ? "" : "driver " + machine.driver,
        machine.cpu, machine.cpus ? fmt::format("{} CPUs", *machine.cpus) : "",
        file.version.empty() ? "" : "ferry " + file.version, file.time, file.path}) {
    facts += fact.empty() ? "" : (facts.empty() ? "" : " · ") + escaped(fact);
  }
  return fmt::format("<h2>{}</h2><p class=\"faint\">{}</p>{}", escaped(node_name(file)), facts,
                     file.on_cpu() ? "<p class=\"cpu\">" + escaped(cpu_figures_note) + "</p>" : "");
}

std::string doctor_part(const diagnosis& found) {
  text_table rows{{"", "Reading", "Found", "Should be"}};
  for (const reading& each : found.readings) {
    rows.push_back({each.subject, each.what, each.found, each.expected});
  }
  return "<h3>Health</h3>" + html_table(rows, 4);
}

std::string trace_part(const traced_run& run) {
  std::string html =
      fmt::format("<h3>Trace</h3><p><code>{}</code> ran for {}. {}</p>", escaped(run.command),
                  format_seconds(run.seconds),
                  escaped(run.problem.value_or(run.findings.empty() ? "It has no finding." : "")));
  std::string items;
  for (const waste& each : run.findings) {
    items += fmt::format(
        "<li><p><b>{}: {}</b>, expected saving {}<br>{} {}, {}, at <code>{}</code><br>"
        "<span class=\"faint\">{}</span></p></li>\n",
        escaped(each.id), format_seconds(each.seconds),
        each.saving ? format_seconds(*each.saving) : "unknown", each.count, escaped(each.what),
        format_byte_size(each.bytes), escaped(each.site), escaped(each.remedy));
  }
  return items.empty() ? html : html + "<ol>" + items + "</ol>";
}

std::vector<std::string> cells_of(const row& each) {
  const std::string variant =
      each.variant + (each.device ? fmt::format(" GPU {}", *each.device) : "");
  std::vector<std::string> cells{each.name, variant, each.direction,
                                 each.skipped ? "skipped: " + *each.skipped : "",
                                 each.bytes == 0 ? "" : format_byte_size(each.bytes)};
  if (!each.skipped) {
    cells[3] = each.noisy == true ? "noisy" : "";
    cells.insert(cells.end(),
                 {format_with_spread(each), format_figure(each.min.value_or(each.figure())),
                  format_figure(each.max.value_or(each.figure())), each.unit_name()});
  }
  return cells;
}

std::string tables_part(const result_file& file) {
  std::string html;
  for (auto first = file.results.begin(); first != file.results.end();) {
    const auto end = std::find_if(first, file.results.end(),
                                  [&](const row& each) { return each.suite != first->suite; });
    text_table rows{{"Case", "Variant", "Way", "Note", "Size", "Median", "Min", "Max", "Unit"}};
    std::transform(first, end, std::back_inserter(rows), cells_of);
    html += folded(first->suite + (file.on_cpu() ? " (a CPU's figures)" : ""), html_table(rows, 4));
    first = end;
  }
  return html.empty() ? ""
                      : "<h3>All results</h3><p class=\"faint\">± is half the width of the middle "
                        "half of the samples.</p>" +
                            html;
}

}  // namespace

std::string report_page(std::span<const result_file> files, const cluster_view& cluster,
                        const verdict& reached) {
  std::string body = verdict_part(reached) + cluster_part(cluster, files.size());
  std::size_t in_full = 0;
  for (const result_file& file : files) {
    // No table across nodes stands in for a trace.
    if (!file.trace && ++in_full > (files.size() > most_files_in_full ? 1 : files.size())) {
      continue;
    }
    body += identity_part(file) + hierarchy_picture(file.results) +
            speed_against_size(file.results) + latency_against_size(file.results) +
            (file.doctor ? doctor_part(*file.doctor) : "") +
            (file.trace ? trace_part(*file.trace) : "") + tables_part(file);
  }
  return fmt::format(R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>ferry report: {}</title><style>{}</style></head>
<body>{}</body></html>
)",
                     escaped(reached.headline), page_style, body);
}

}  // namespace ferry::tools
