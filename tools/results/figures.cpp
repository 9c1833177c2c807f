#include "results/figures.hpp"

#include "system/byte_size.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace ferry::tools {
namespace {

std::size_t characters_in(const std::string& text) {
  return static_cast<std::size_t>(
      std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; }));
}

}  // namespace

std::string format_figure(double value) {
  const int decimals = (value < 100 ? 1 : 0) + (value < 10 ? 1 : 0) + (value < 1 ? 1 : 0);
  return fmt::format("{:.{}f}", value, decimals);
}

std::string format_seconds(double seconds) {
  return seconds < 1 ? format_figure(seconds * 1e3) + " ms" : format_figure(seconds) + " s";
}

std::string format_with_spread(const row& measured) {
  if (!measured.sound()) {
    return measured.wrong() ? "WRONG" : "-";
  }
  const std::string spread = measured.spread ? fmt::format(" ±{:.0f}%", 50 * *measured.spread)
                                             : (measured.samples == 1U ? " (once)" : "");
  return format_figure(measured.figure()) + spread + (measured.noisy == true ? "~" : "");
}

std::string label_of(const row& measured) {
  std::string label = measured.suite + ": " + measured.name;
  for (const std::string& part :
       {measured.variant, measured.direction,
        measured.bytes == 0 ? "" : detail::format_byte_size(measured.bytes)}) {
    label += part.empty() || part == "none" || part == "device" ? "" : ", " + part;
  }
  return label;
}

std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char byte) { return byte < 0x20 || byte == 0x7F; }, '?');
  return text;
}

std::string format_table(const text_table& rows, std::size_t left_columns) {
  std::vector<std::size_t> widths;
  for (const auto& cells : rows) {
    widths.resize(std::max(widths.size(), cells.size()));
    for (std::size_t column = 0; column < cells.size(); ++column) {
      widths[column] = std::max(widths[column], characters_in(cells[column]));
    }
  }
  std::string text;
  for (const auto& cells : rows) {
    std::string line;
    for (std::size_t column = 0; column < cells.size(); ++column) {
      const std::string gap(widths[column] - characters_in(cells[column]), ' ');
      line += "  ";
      line += column < left_columns ? cells[column] + gap : gap + cells[column];
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += printable(line) + "\n";
  }
  return text;
}

better better_for(const std::string& unit) {
  if (unit.ends_with("/s") || unit == "B/clock/SM") {
    return better::higher;
  }
  return unit == "us" || unit == "ns" || unit == "cycles" ? better::lower : better::neither;
}

std::vector<std::size_t> latency_steps(std::span<const row> rows) {
  constexpr double climb = 1.15;
  std::vector<std::size_t> steps;
  const row* before = nullptr;
  bool climbing = false;
  for (const row& each : rows) {
    if (each.name != "chase" || each.unit != "cycles" || !each.sound()) {
      continue;
    }
    const bool climbs = before != nullptr && each.figure() > climb * before->figure();
    if (climbs && !climbing) {
      steps.push_back(before->bytes);
    }
    climbing = climbs;
    before = &each;
  }
  return steps;
}

}  // namespace ferry::tools
