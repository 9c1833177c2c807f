#include "bench/table.hpp"

#include "machine/machine.hpp"

#include <ferry/device.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

namespace ferry::tools {

void print_table(const std::string& title, const text_table& rows, std::size_t left_columns) {
  if (on_host_backend()) {
    return;
  }
  const std::string table = format_table(rows, left_columns);
  fmt::print("{}\n{}\n{}{}\n", title, hardware_note(current_device().get()), table,
             table.find("%~") == std::string::npos ? "" : "  ~ marks a noisy figure\n");
  static_cast<void>(std::fflush(stdout));
}

std::string format_result(const result& measured) { return format_with_spread(measured.as_row()); }

void comparison::add(const std::string& label, std::span<const result> results) {
  const result& ours = results.back();
  const std::span<const result> others = results.first(results.size() - 1);
  if (rows_.empty()) {
    unit_ = ours.work.scale.unit;
    auto& header = rows_.emplace_back(1, "");
    for (const result& each : results) {
      header.push_back(each.name);
    }
    for (const result& other : others) {
      header.push_back("x " + other.name);
    }
  }
  auto& cells = rows_.emplace_back(1, label);
  for (const result& each : results) {
    if (!each.skipped.empty()) {
      cells.emplace_back("-");
      if (const std::string note = each.name + ": " + each.skipped;
          std::ranges::find(skipped_, note) == skipped_.end()) {
        skipped_.push_back(note);
      }
    } else {
      cells.push_back(format_result(each));
    }
  }
  for (const result& other : others) {
    cells.push_back(other.verified && ours.verified
                        ? fmt::format("{:.2f}", other.median_sample() / ours.median_sample())
                        : "-");
  }
}

void comparison::print(const std::string& title) const {
  if (rows_.empty() || on_host_backend()) {
    return;
  }
  print_table(fmt::format("{} (median {})", title, unit_), rows_);
  for (const std::string& note : skipped_) {
    fmt::print("  skipped {}\n\n", note);
  }
}

}  // namespace ferry::tools
