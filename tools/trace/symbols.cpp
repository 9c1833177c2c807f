#include "trace/symbols.hpp"

#include "system/descriptor.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <sstream>

namespace ferry::tools {
namespace {

/// Empty if the program cannot be run.
std::string output_of(std::vector<std::string> words) {
  std::vector<char*> arguments;
  std::ranges::transform(words, std::back_inserter(arguments),
                         [](std::string& word) { return word.data(); });
  arguments.push_back(nullptr);
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    return "";
  }
  const detail::descriptor reader(ends[0]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const bool started =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ) == 0;
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string text;
  std::array<char, 4096> part{};
  for (ssize_t got = 0; (got = read(reader.get(), part.data(), part.size())) > 0;) {
    text.append(part.data(), static_cast<std::size_t>(got));
  }
  if (started) {
    waitpid(child, nullptr, 0);
  }
  return text;
}

/// Whether a function belongs to the static CUDA runtime or to ferry's headers. Those are linked
/// into the program's own file, but are not where its author made the call.
bool is_library_function(std::string_view function) {
  for (const std::string_view prefix : {"cudaError ", "void ", "__", "lib"}) {
    function.remove_prefix(function.starts_with(prefix) ? prefix.size() : 0);
  }
  return function.starts_with("cudart") || function.starts_with("ferry::") ||
         (function.starts_with("cuda") && function.size() > 4 &&
          std::isupper(static_cast<unsigned char>(function[4])) != 0);
}

std::string without_parameters(std::string function) {
  constexpr std::string_view anonymous = "(anonymous namespace)::";
  for (std::size_t at = 0; (at = function.find(anonymous)) != std::string::npos;) {
    function.erase(at, anonymous.size());
  }
  return function.substr(0, function.find('('));
}

}  // namespace

std::string string_of(const recording::text& text) {
  return {text.begin(), std::ranges::find(text, '\0')};
}

std::vector<std::string> site_names::of(const recording& process) {
  std::map<std::string, std::vector<std::uint64_t>> unresolved;
  for (const recording::site& site : process.sites) {
    for (const recording::frame& frame : site.frames) {
      const std::string module = string_of(process.modules.items.at(frame.module));
      if (site.python_line.front() == '\0' && known_.try_emplace({module, frame.offset}).second) {
        unresolved[module].push_back(frame.offset);
      }
    }
  }
  for (const auto& [module, offsets] : unresolved) {
    resolve(module, offsets);
  }
  std::vector<std::string> names;
  for (const recording::site& site : process.sites) {
    const std::string line = string_of(site.python_line);
    names.push_back(line.empty() ? native_name(process, site)
                                 : line + (site.first_line_only ? " (the first of them)" : ""));
  }
  return names;
}

void site_names::resolve(const std::string& module, const std::vector<std::uint64_t>& offsets) {
  std::vector<std::string> words{"addr2line",  "--addresses", "--functions",    "--inlines",
                                 "--demangle", "--basenames", "--exe=" + module};
  for (const std::uint64_t offset : offsets) {
    words.push_back(fmt::format("{:#x}", offset));
  }
  std::istringstream lines(output_of(std::move(words)));
  std::vector<symbol>* symbols = nullptr;
  for (std::string first, place; std::getline(lines, first);) {
    if (first.starts_with("0x")) {
      symbols = &known_[{module, std::strtoull(first.c_str(), nullptr, 16)}];
    } else if (std::getline(lines, place) && symbols != nullptr && first != "??") {
      const bool has_line = place.find('?') == std::string::npos && !place.ends_with(":0");
      symbols->push_back(
          {without_parameters(first), has_line ? place.substr(0, place.find(" (")) : ""});
    }
  }
}

std::string site_names::native_name(const recording& process, const recording::site& site) {
  for (const recording::frame& frame : site.frames) {
    const std::string module = string_of(process.modules.items.at(frame.module));
    const std::string file = std::filesystem::path(module).filename();
    const std::vector<symbol>& symbols = known_[{module, frame.offset}];
    if (symbols.empty()) {
      return file + " (no symbols)";
    }
    for (const auto& [function, line] : symbols) {
      if (!is_library_function(function)) {
        return line.empty() ? fmt::format("{} in {}", function, file)
                            : fmt::format("{} in {}", line, function);
      }
    }
  }
  return "an unknown place";
}

}  // namespace ferry::tools
