#include "cli/child.hpp"
#include "results/figures.hpp"
#include "results/text_file.hpp"
#include "run/protocol.hpp"
#include "system/byte_size.hpp"
#include "system/settings.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>

namespace ferry::tools {
namespace {

std::string appended(const char* variable, const std::string& value) {
  const char* before = std::getenv(variable);
  return before == nullptr || *before == '\0' ? value : before + (":" + value);
}

variables preload_variables() {
  const std::optional<std::filesystem::path> library = own_library(preload_library);
  if (!library) {
    throw error(
        fmt::format("ferry run: {} is not in lib/ferry beside the command; install ferry again",
                    preload_library));
  }
  if (library->native().find(':') != std::string::npos) {
    throw error(
        fmt::format("ferry run: '{}' cannot be preloaded; move ferry to a path without a colon",
                    library->string()));
  }
  // The loader splits LD_PRELOAD at spaces, so a library whose path has one is preloaded by name
  // and found through LD_LIBRARY_PATH.
  const bool by_name = library->native().find(' ') != std::string::npos;
  // ferry's library goes last, so that libraries that are already preloaded still see every call.
  variables added{{"LD_PRELOAD", appended("LD_PRELOAD", by_name ? preload_library : *library)},
                  // AddressSanitizer would refuse to start behind any preloaded library.
                  {"ASAN_OPTIONS", appended("ASAN_OPTIONS", "verify_asan_link_order=0")}};
  if (by_name) {
    added.emplace_back("LD_LIBRARY_PATH", appended("LD_LIBRARY_PATH", library->parent_path()));
  }
  return added;
}

void print_tally(const std::filesystem::path& path) {
  run_stats all{};
  std::ifstream(path).read(reinterpret_cast<char*>(&all), sizeof all);
  text_table rows{{"", "copies", "size"}};
  for (std::size_t index = 0; index < all.of.size(); ++index) {
    if (const run_stats::counts& each = all.of[index]; each.calls > 0) {
      rows.push_back({outcome_names.at(index), std::to_string(each.calls),
                      detail::format_byte_size(each.bytes)});
    }
  }
  fmt::print(stderr, "ferry run: {}",
             rows.size() == 1 ? "the command made no CUDA copy that ferry could see\n"
                              : "the command's copies\n" + format_table(rows));
}

command_result run_and_count(command_line command, variables added) {
  const temporary_folder folder;
  const std::filesystem::path path = folder.path() / "stats";
  write_text(path, std::string(sizeof(run_stats), '\0'));
  added.emplace_back(stats_variable, path);
  const command_result ended = supervise(command, added);
  if (ended.started) {
    print_tally(path);
  }
  return ended;
}

}  // namespace

int run_command(command_line command, bool stats) {
  // Report a bad FERRY_ variable now. Inside the program it would only turn the acceleration off.
  static_cast<void>(detail::current_settings());
  return stats ? run_and_count(command, preload_variables()).propagate()
               : exec_command(command, preload_variables());
}

}  // namespace ferry::tools
