#include "report/host_list.hpp"

#include "results/text_file.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <sstream>

namespace ferry::tools {
namespace {

constexpr std::size_t most_hosts = 100'000;
constexpr std::size_t npos = std::string_view::npos;

[[noreturn]] void refuse(std::string_view name) {
  throw invalid_argument(
      fmt::format("ferry report: cannot read the hosts '{}'; write ranges as node[01-04,7], for "
                  "at most {} hosts",
                  name, most_hosts));
}

unsigned number_in(std::string_view digits, std::string_view name) {
  unsigned value = 0;
  const char* last = digits.data() + digits.size();
  if (const auto [end, failure] = std::from_chars(digits.data(), last, value);
      failure != std::errc() || end != last) {
    refuse(name);
  }
  return value;
}

void expand(const std::string& name, std::vector<std::string>& hosts) {
  constexpr std::size_t longest_name = 4096;
  const std::size_t open = name.find('[');
  const std::size_t close = name.find(']');
  if (hosts.size() >= most_hosts || name.size() > longest_name) {
    refuse(name);
  }
  if (open == npos && close == npos) {
    hosts.push_back(name);
    return;
  }
  if (close == npos || open == npos || close <= open + 1) {
    refuse(name);
  }
  std::istringstream ranges(name.substr(open + 1, close - open - 1));
  for (std::string range; std::getline(ranges, range, ',');) {
    const std::string low = range.substr(0, range.find('-'));
    const std::size_t first = number_in(low, name);
    const std::size_t last = number_in(range.substr(range.find('-') + 1), name);
    if (last < first) {
      refuse(name);
    }
    for (std::size_t number = first; number <= last; ++number) {
      expand(fmt::format("{}{:0{}}{}", name.substr(0, open), number, low.size(),
                         name.substr(close + 1)),
             hosts);
    }
  }
}

}  // namespace

std::vector<std::string> parse_hosts(std::string_view list) {
  std::string spaced(list);
  bool in_range = false;
  for (char& letter : spaced) {
    in_range = letter == '[' || (in_range && letter != ']');
    letter = letter == ',' && !in_range ? ' ' : letter;
  }
  std::vector<std::string> hosts;
  std::istringstream words(spaced);
  for (std::string word; words >> word;) {
    if (word.find('=') == npos) {
      expand(word.substr(0, word.find(':')), hosts);
    }
  }
  return hosts;
}

std::vector<std::string> read_hosts(const std::filesystem::path& path) {
  std::string text = read_text(detail::input_file(path));
  std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  std::string list;
  for (std::string line; std::getline(lines, line);) {
    list += line.substr(0, line.find('#')) + ' ';
  }
  std::vector<std::string> hosts = parse_hosts(list);
  if (hosts.empty()) {
    detail::refuse_file(path, "it names no host; list one on each line");
  }
  return hosts;
}

std::string short_host_name(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) {
    return static_cast<char>(std::tolower(letter));
  });
  const bool is_address = name.find_first_not_of("0123456789.") == npos;
  return is_address ? name : name.substr(0, name.find('.'));
}

}  // namespace ferry::tools
