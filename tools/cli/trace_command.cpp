#include "bench/stopwatch.hpp"
#include "cli/child.hpp"
#include "cli/job.hpp"
#include "cli/outputs.hpp"
#include "machine/machine.hpp"
#include "results/figures.hpp"
#include "system/byte_size.hpp"
#include "system/settings.hpp"
#include "trace/calibration.hpp"
#include "trace/collect.hpp"
#include "trace/cupti_library.hpp"
#include "trace/findings.hpp"
#include "trace/recording.hpp"

#include <fmt/format.h>

#include <cstdlib>

namespace ferry::tools {
namespace {

namespace fs = std::filesystem;

constexpr const char* injection_variable = "CUDA_INJECTION64_PATH";

/// Finds CUPTI in a CUDA toolkit, or in NVIDIA's wheel beside ferry's, for programs that do not
/// bring their own.
std::optional<fs::path> find_cupti(const fs::path& own_folder) {
  std::vector<fs::path> roots;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const char* root = std::getenv(variable)) {
      roots.emplace_back(root);
    }
  }
  const fs::path wheels = own_folder / "../../../nvidia";
  roots.insert(roots.end(),
               {wheels / "cu13", wheels / "cuda_cupti", FERRY_TOOLKIT, "/usr/local/cuda"});
  for (const fs::path& root : roots) {
    for (const char* folder : {"lib64", "lib", "extras/CUPTI/lib64"}) {
      if (std::error_code ignored; fs::exists(root / folder / cupti_name(), ignored)) {
        return fs::absolute(root / folder / cupti_name());
      }
    }
  }
  return std::nullopt;
}

/// The variables that make CUDA load the tracer. If it cannot be loaded, there are none, and the
/// reason is noted in `run`.
variables injection_variables(const fs::path& recordings, traced_run& run) {
  const std::optional<fs::path> library = own_library(trace_library);
  if (const char* other = std::getenv(injection_variable); other != nullptr && *other != '\0') {
    run.problem = fmt::format("Nothing was traced: another profiler is attached, through {}.",
                              injection_variable);
    return {};
  }
  if (!library) {
    run.problem =
        "Nothing was traced: this ferry was built without CUPTI; install the toolkit's, and build "
        "it again.";
    return {};
  }
  variables added{{injection_variable, *library}, {recording_variable, recordings}};
  if (const std::optional<fs::path> cupti = find_cupti(library->parent_path())) {
    added.emplace_back(cupti_variable, *cupti);
  }
  return added;
}

void print_summary(const traced_run& run, bool rates_of_cpu) {
  constexpr std::size_t max_shown = 10;
  fmt::print(stderr, "\nferry trace: {} finding(s) in {}, from {} process(es) that used CUDA\n",
             run.findings.size(), format_seconds(run.seconds), run.processes);
  if (run.problem) {
    fmt::print(stderr, "{}\n", *run.problem);
  }
  if (rates_of_cpu) {
    fmt::print(stderr, "The savings come from the {}\n", cpu_figures_note);
  }
  for (std::size_t index = 0; index < std::min(run.findings.size(), max_shown); ++index) {
    const waste& each = run.findings[index];
    fmt::print(stderr, "\n{:>2}. {}: {}, expected saving {}\n    {} {}, {}\n    at {}\n    {}\n",
               index + 1, each.id, format_seconds(each.seconds),
               each.saving ? format_seconds(*each.saving) : "unknown", each.count, each.what,
               detail::format_byte_size(each.bytes), printable(each.site), each.remedy);
  }
  if (run.findings.size() > max_shown) {
    fmt::print(stderr, "\n--json has the other {}.\n", run.findings.size() - max_shown);
  }
}

void report(traced_run run, const std::optional<std::string>& json) {
  std::vector<row> rates;
  try {
    rates = needs_rates(run.calls) ? calibrate(chosen_device()) : rates;
  } catch (const error& failure) {
    fmt::print(stderr, "ferry trace: cannot measure what a faster copy would save: {}\n",
               failure.what());
  }
  run.findings = find_waste(run.calls, rates);
  print_summary(run, !rates.empty() && on_host_backend());
  if (json) {
    result_file file =
        start_results(why_no_backend() ? std::nullopt : std::optional(chosen_device()));
    file.results = std::move(rates);
    file.trace = std::move(run);
    write_outputs({json, {}}, std::move(file));
  }
}

/// Sets `ended` as soon as the command has ended, so that the caller has it even if writing the
/// results then throws.
void trace(command_line command, const trace_arguments& paths, command_result& ended) {
  traced_run run;
  for (command_line word = command; *word != nullptr; ++word) {
    (run.command += word == command ? "" : " ") += *word;
  }
  {
    const temporary_folder recordings;
    variables added = injection_variables(recordings.path(), run);
    const bool cupti_found = !added.empty() && added.back().first == cupti_variable;
    if (paths.timeline) {
      added.emplace_back(timeline_variable, "1");
    }
    const auto names_descriptor = [](const std::optional<std::string>& path) {
      return path && (path->starts_with("/dev/") || path->starts_with("/proc/"));
    };
    const stopwatch watch;
    ended =
        supervise(command, added, names_descriptor(paths.json) || names_descriptor(paths.timeline));
    run.seconds = watch.elapsed().count();
    if (!ended.started) {
      return;
    }
    collect(recordings.path(), paths.timeline, run);
    if (!run.problem && run.processes == 0 && !cupti_found && open_cupti(nullptr) == nullptr) {
      run.problem = fmt::format("CUPTI was not found; put {} on LD_LIBRARY_PATH.", cupti_name());
    }
  }
  report(std::move(run), paths.json);
}

}  // namespace

int trace_command(command_line command, const trace_arguments& arguments) {
  // A bad setting should not come to light only after a long run.
  static_cast<void>(detail::current_settings());
  const trace_arguments paths{path_of_this_rank(arguments.json),
                              path_of_this_rank(arguments.timeline)};
  require_outputs(std::array{paths.json, paths.timeline});
  command_result ended{};
  try {
    trace(command, paths, ended);
  } catch (const std::exception& failure) {
    // If the command failed too, its status is the one to return.
    if (!ended.started || ended.status == 0) {
      throw;
    }
    fmt::print(stderr, "{}\n", failure.what());
  }
  return ended.propagate();
}

}  // namespace ferry::tools
