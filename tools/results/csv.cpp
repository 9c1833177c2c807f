#include "results/csv.hpp"

#include <fmt/format.h>

namespace ferry::tools {
namespace {

std::string cell(const std::string& text) { return csv_text(text); }

template <class Number>
std::string cell(const Number& value) {
  return fmt::format("{}", value);
}

template <class T>
std::string cell(const std::optional<T>& value) {
  return value ? cell(*value) : "";
}

}  // namespace

std::string csv_text(std::string_view text) {
  const bool like_formula = text.find_first_of("=+-@\t\r") == 0;
  std::string quoted = like_formula ? "\"'" : "\"";
  for (const char letter : text) {
    quoted.append(letter == '"' ? 2 : 1, letter);
  }
  return quoted + '"';
}

std::string to_csv(std::span<const result_file> files) {
  std::string text = "backend,host,gpu,rank";
  const row any;
  row::fields(any, [&](const char* name, const auto& /*field*/) { (text += ',') += name; });
  text += "\r\n";
  for (const result_file& file : files) {
    for (row each : file.results) {
      const std::string& gpu = file.gpu_of(each);
      each.device = each.device ? each.device : file.machine.device;
      text += fmt::format("{},{},{},{}", cell(file.backend), cell(file.machine.host), cell(gpu),
                          cell(file.machine.rank));
      row::fields(each,
                  [&](const char* /*name*/, const auto& field) { (text += ',') += cell(field); });
      text += "\r\n";
    }
  }
  return text;
}

}  // namespace ferry::tools
