#include "backend/context.hpp"
#include "bench/suites.hpp"
#include "cli/info.hpp"
#include "cli/json_report.hpp"
#include "cli/machine.hpp"
#include "system/atomic_file.hpp"
#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <string>

namespace ferry::tools {
namespace {

constexpr int exit_failure = 1;
constexpr int exit_usage = 2;

struct bench_arguments {
  std::string suite = "copy";
  std::string size;
  std::string json;
  bench_options options;
};

CLI::App* add_bench(CLI::App& app, bench_arguments& arguments) {
  CLI::App* bench = app.add_subcommand("bench", "Measure ferry beside CUDA's own calls");
  std::vector<std::string> names;
  std::string footer = "Suites:";
  for (const suite& each : all_suites()) {
    names.emplace_back(each.name);
    footer += fmt::format("\n  {:<10}{}", each.name, each.summary);
  }
  bench->footer(footer);
  bench->add_option("suite", arguments.suite, "What to measure (default: copy)")
      ->check(CLI::IsMember(names));
  bench
      ->add_option("--size", arguments.size,
                   "Bytes to move, such as 128M or 1.5G; for sweep, the largest")
      ->type_name("SIZE");
  bench->add_option("--repeat", arguments.options.repeat, "Samples of each case")
      ->check(CLI::Range(1, 1'000'000));
  bench->add_option("--device", arguments.options.device, "The GPU's number (default: 0)");
  bench->add_option("--json", arguments.json, "Also write the results to this file")
      ->type_name("FILE");
  bench
      ->add_option("--folder", arguments.options.folder,
                   "Where the file suite writes (default: here)")
      ->check(CLI::ExistingDirectory);
  bench->add_flag("--managed", arguments.options.managed,
                  "Measure managed memory on a real GPU too");
  return bench;
}

void print_notices() {
  if (std::string_view(FERRY_BUILD_TYPE) != "Release" ||
      !std::string_view(FERRY_SANITIZERS).empty()) {
    fmt::print(
        stderr,
        "ferry: warning: this is not a plain Release build, so its figures understate ferry\n");
  }
  if (on_host_backend()) {
    fmt::print(stderr,
               "ferry: no GPU is in use, so this runs on the host back end, with less data and "
               "fewer samples; the figures are a CPU's\n");
  }
}

int run_bench(bench_arguments arguments, const CLI::App& given) {
  try {
    if (given.count("--size") > 0) {
      arguments.options.size = detail::parse_byte_size(arguments.size, "ferry bench: --size");
    }
    detail::require_device(arguments.options.device);
  } catch (const invalid_argument& failure) {
    fmt::print(stderr, "{}\n", failure.what());
    return exit_usage;
  }
  const bool wants_json = given.count("--json") > 0;
  if (wants_json) {
    detail::atomic_file::require_writable(arguments.json);
  }
  print_notices();
  detail::active_backend().set_device(arguments.options.device);
  bench_run run(arguments.suite, arguments.options);
  std::ranges::find(all_suites(), arguments.suite, &suite::name)->measure(run);
  if (wants_json) {
    write_report(arguments.json, arguments.options.device, run.results());
  }
  for (const result& each : run.results()) {
    if (each.skipped.empty() && !each.verified) {
      throw error(
          fmt::format("ferry bench: '{}' ({} {}) gave wrong bytes, so its figure means nothing",
                      each.name, each.work.variant, each.work.direction));
    }
  }
  return 0;
}

int run(int count, char** words) {
  CLI::App app("One copy, from any memory in any shape to any other, at the speed of the link.",
               "ferry");
  app.set_version_flag("--version", "ferry " + version());
  app.require_subcommand(0, 1);
  const CLI::App* info =
      app.add_subcommand("info", "Show the GPUs, their links, the CPUs and what is supported");
  bench_arguments arguments;
  const CLI::App* bench = add_bench(app, arguments);
  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& failure) {
    return app.exit(failure) == 0 ? 0 : exit_usage;
  }
  detail::allow_host_fallback();
  if (bench->parsed()) {
    return run_bench(arguments, *bench);
  }
  if (info->parsed()) {
    print_info();
    return 0;
  }
  fmt::print(stderr, "{}", app.help());
  return exit_usage;
}

}  // namespace
}  // namespace ferry::tools

int main(int count, char** words) {
  try {
    const int status = ferry::tools::run(count, words);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      throw ferry::error("ferry: cannot write to standard output");
    }
    return status;
  } catch (const std::exception& failure) {
    static_cast<void>(std::fprintf(stderr, "%s\n", failure.what()));
    return ferry::tools::exit_failure;
  }
}
