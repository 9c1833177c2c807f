#include "bench/table.hpp"

#include "cli/machine.hpp"

#include <ferry/device.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>

namespace ferry::tools {

void print_table(const std::string& title, const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  fmt::print("{}\n{}\n", title, hardware_note(current_device().get()));
  for (const auto& row : rows) {
    std::string line = fmt::format("  {:<{}}", row.front(), widths.front());
    for (std::size_t column = 1; column < row.size(); ++column) {
      line += fmt::format("  {:>{}}", row[column], widths[column]);
    }
    fmt::print("{}\n", line);
  }
  fmt::print("\n");
  static_cast<void>(std::fflush(stdout));
}

std::string format_figure(double value) {
  const int decimals = (value < 100 ? 1 : 0) + (value < 10 ? 1 : 0) + (value < 1 ? 1 : 0);
  return fmt::format("{:.{}f}", value, decimals);
}

void comparison::add(const std::string& label, std::span<const result> race) {
  const result& ours = race.back();
  const std::span<const result> peers = race.first(race.size() - 1);
  if (rows_.empty()) {
    unit_ = ours.work.scale.unit;
    auto& header = rows_.emplace_back(1, "");
    for (const result& each : race) {
      header.push_back(each.name);
    }
    for (const result& peer : peers) {
      header.push_back("x " + peer.name);
    }
  }
  auto& row = rows_.emplace_back(1, label);
  for (const result& each : race) {
    if (!each.skipped.empty()) {
      row.emplace_back("-");
      if (const std::string note = each.name + ": " + each.skipped;
          std::ranges::find(skipped_, note) == skipped_.end()) {
        skipped_.push_back(note);
      }
    } else {
      row.push_back(each.verified ? format_figure(each.figures().median) : "WRONG");
    }
  }
  for (const result& peer : peers) {
    row.push_back(peer.verified && ours.verified
                      ? fmt::format("{:.2f}", peer.median_sample() / ours.median_sample())
                      : "-");
  }
}

void comparison::print(const std::string& title) const {
  if (rows_.empty()) {
    return;
  }
  print_table(fmt::format("{} (median {})", title, unit_), rows_);
  for (const std::string& note : skipped_) {
    fmt::print("  skipped {}\n\n", note);
  }
}

}  // namespace ferry::tools
