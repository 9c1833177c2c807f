#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

namespace ferry::detail {
namespace {

std::optional<double> unit_size(std::string_view unit) {
  if (unit.empty() || unit == "b") {
    return 1.0;
  }
  const std::size_t power = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos ||
      !(rest.empty() || rest == "i" || rest == "ib" || rest == "b")) {
    return std::nullopt;
  }
  return std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  return first == std::string_view::npos
             ? std::string_view()
             : text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

}  // namespace

std::size_t parse_byte_size(std::string_view text, std::string_view what) {
  const auto refusal = [&](std::string_view reason) {
    return invalid_argument(fmt::format(
        "{}: '{}' {}; write a size such as 4096, 128M, 128MiB or 1.5G", what, text, reason));
  };
  const std::string_view digits = trimmed(text);
  if (digits.find(',') != std::string_view::npos) {
    throw refusal("has a comma, which could mark decimals or thousands");
  }
  double number = 0;
  const auto [end, failure] = std::from_chars(digits.data(), digits.data() + digits.size(), number,
                                              std::chars_format::fixed);
  if (failure != std::errc() || !std::isfinite(number)) {
    throw refusal("does not start with a number");
  }
  std::string unit(trimmed(digits.substr(static_cast<std::size_t>(end - digits.data()))));
  for (char& letter : unit) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  const std::optional<double> scale = unit_size(unit);
  if (!scale) {
    throw refusal("has an unknown unit");
  }
  const double bytes = number * *scale;
  if (bytes < 1) {
    throw refusal("is less than one byte");
  }
  if (*scale == 1.0 && bytes != std::floor(bytes)) {
    throw refusal("is not a whole number of bytes");
  }
  // A double holds every whole number up to here.
  if (bytes > 0x1p53) {
    throw refusal("is too large");
  }
  return static_cast<std::size_t>(std::llround(bytes));
}

std::string format_byte_size(std::size_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) {
    value /= 1024;
  }
  return fmt::format("{:.4g} {}", value, units.at(unit));
}

}  // namespace ferry::detail
