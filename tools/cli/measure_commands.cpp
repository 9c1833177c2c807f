// ferry bench and ferry doctor.
#include "backend/context.hpp"
#include "bench/stopwatch.hpp"
#include "bench/suites.hpp"
#include "bench/verification.hpp"
#include "cli/job.hpp"
#include "cli/outputs.hpp"
#include "doctor/survey.hpp"
#include "machine/machine.hpp"
#include "results/figures.hpp"
#include "system/byte_size.hpp"

#include <ferry/device.hpp>
#include <ferry/pool.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

namespace ferry::tools {
namespace {

/// The GPU that was asked for, or else every visible GPU; in a job, this rank's share of them.
std::vector<int> devices_to_examine(std::optional<int> asked) {
  std::vector<int> devices{chosen_device(asked)};
  const int step = place_in_job() ? detail::current_settings().local_ranks : 1;
  while (!asked && devices.back() + step < device_count()) {
    devices.push_back(devices.back() + step);
  }
  return devices;
}

void warn_unless_release() {
  if (std::string_view(FERRY_BUILD_TYPE) != "Release" ||
      !std::string_view(FERRY_SANITIZERS).empty()) {
    fmt::print(
        stderr,
        "ferry: warning: this is not a plain Release build, so its figures understate ferry\n");
  }
}

/// Under `bench all`, a suite that runs out of memory or disk is skipped, so that the others still
/// run.
void run_suite(const suite& chosen, const bench_options& options, result_file& file) {
  const bool one_of_many = options.brief;
  const stopwatch watch;
  bench_run run(std::string(chosen.name), options);
  const auto skip = [&](const error& failure) {
    if (!one_of_many) {
      throw;
    }
    run.skip("the rest", failure.what());
  };
  try {
    chosen.measure(run);
  } catch (const out_of_memory& failure) {
    skip(failure);
  } catch (const file_error& failure) {
    skip(failure);
  }
  std::ranges::move(run.rows(), std::back_inserter(file.results));
  if (one_of_many) {
    trim();
    const double seconds = watch.elapsed().count();
    static_cast<void>(std::fflush(stdout));
    fmt::print(stderr, "ferry: {} took {:.1f} s\n", chosen.name, seconds);
  }
}

}  // namespace

int bench_command(bench_arguments arguments) {
  if (arguments.list) {
    for (const suite& each : all_suites()) {
      fmt::print("{:<11}{}\n", each.name, each.summary);
    }
    return 0;
  }
  bench_options& options = arguments.options;
  if (const std::optional<std::string> size = arguments.size) {
    options.size = as_usage([&] { return detail::parse_byte_size(*size, "ferry bench: --size"); });
  }
  options.device = chosen_device(arguments.device);
  const output_paths paths = prepare_outputs(arguments.outputs);
  warn_unless_release();
  result_file file = start_results(options.device);
  const bool all = arguments.suite == "all";
  options.brief = all;
  if (all) {
    examine({&options.device, 1}, {}, file);
  }
  detail::active_backend().set_device(options.device);
  for (const suite& each : all_suites()) {
    if (all || each.name == arguments.suite) {
      run_suite(each, options, file);
    }
  }
  if (on_host_backend()) {
    fmt::print("{}", format_verification(file.results));
    // The results may go to /dev/stdout too, and must follow this.
    static_cast<void>(std::fflush(stdout));
  }
  // An idle GPU slows its PCIe link down, so read the link again after the work.
  file.machine = identify(options.device);
  write_outputs(paths, file);
  if (const auto wrong = std::ranges::find_if(file.results, &row::wrong);
      wrong != file.results.end()) {
    throw error(fmt::format("ferry bench: '{}' gave wrong bytes, so its figure means nothing",
                            label_of(*wrong)));
  }
  return 0;
}

int doctor_command(const doctor_arguments& arguments) {
  const std::optional<std::string> problem = why_no_backend();
  const std::vector<int> devices =
      problem ? std::vector<int>() : devices_to_examine(arguments.device);
  const output_paths paths = prepare_outputs(arguments.outputs);
  const std::optional<int> first = problem ? std::nullopt : std::optional(devices.front());
  result_file file = start_results(first);
  examine(devices, {.expected_gpus = arguments.expected_gpus, .why_no_gpu = problem}, file);
  file.machine = identify(first);
  if (devices.size() > 1) {
    std::ranges::transform(devices, std::back_inserter(file.gpus.emplace()), identify);
  }
  write_outputs(paths, file);
  return file.doctor && std::ranges::any_of(file.doctor->findings, &finding::serious) ? exit_failure
                                                                                      : 0;
}

}  // namespace ferry::tools
