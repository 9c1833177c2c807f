#include "system/settings.hpp"

#include "system/byte_size.hpp"
#include "system/launcher.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <charconv>
#include <cstdlib>
#include <string_view>

namespace ferry::detail {
namespace {

[[noreturn]] void refuse(std::string_view name, std::string_view value, std::string_view allowed) {
  throw invalid_argument(fmt::format("{}: '{}' is not valid; use {}", name, value, allowed));
}

std::optional<int> whole_number(std::string_view text) {
  int value = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool valid = failure == std::errc() && end == text.data() + text.size();
  return valid ? std::optional(value) : std::nullopt;
}

}  // namespace

settings read_settings(const environment& lookup) {
  const auto get = [&](const char* name) {
    const char* value = lookup(name);
    return std::string_view(value == nullptr ? "" : value);
  };
  settings read;
  if (const auto text = get("FERRY_BACKEND"); !text.empty()) {
    if (text != "cuda" && text != "host") {
      refuse("FERRY_BACKEND", text, "cuda or host");
    }
    read.backend = text == "cuda" ? backend_kind::cuda : backend_kind::host;
  }
  if (const auto text = get("FERRY_THREADS"); !text.empty()) {
    read.threads = whole_number(text);
    if (!read.threads || *read.threads < 1 || *read.threads > max_threads) {
      refuse("FERRY_THREADS", text, fmt::format("a whole number from 1 to {}", max_threads));
    }
  }
  if (const auto text = get("FERRY_PINNED_LIMIT"); !text.empty()) {
    read.pinned_limit = parse_byte_size(text, "FERRY_PINNED_LIMIT");
  }
  if (const auto text = get("FERRY_LOG"); !text.empty()) {
    if (text != "0" && text != "1") {
      refuse("FERRY_LOG", text, "1 or 0");
    }
    read.log = text == "1";
  }
  read.local_ranks = read_local_ranks(lookup);
  return read;
}

const settings& current_settings() {
  static const settings read = read_settings([](const char* name) { return std::getenv(name); });
  return read;
}

}  // namespace ferry::detail
