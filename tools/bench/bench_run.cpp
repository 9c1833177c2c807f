#include "bench/bench_run.hpp"

#include "backend/backend.hpp"
#include "bench/stopwatch.hpp"
#include "machine/machine.hpp"
#include "system/byte_size.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace ferry::tools {
namespace {

/// Shown only on a terminal, and erased when done.
class progress_bar {
 public:
  explicit progress_bar(std::string label) : label_(std::move(label)) {}
  progress_bar(const progress_bar&) = delete;
  progress_bar& operator=(const progress_bar&) = delete;
  ~progress_bar() { print(""); }

  void show(int done, int total) const {
    constexpr int width = 24;
    const auto filled = static_cast<std::size_t>(static_cast<long long>(width) * done / total);
    print(fmt::format("[{:<{}}] {}", std::string(filled, '#'), width, label_).c_str());
  }

 private:
  void print(const char* text) const noexcept {
    if (visible_) {
      static_cast<void>(std::fprintf(stderr, "\r\033[K%s", text));
    }
  }

  std::string label_;
  bool visible_ = isatty(STDERR_FILENO) != 0;
};

/// Waits for ferry's workers to stop spinning. Otherwise they would slow a baseline's sample, or
/// give ferry's own sample a head start.
void let_workers_sleep() {
  for (const stopwatch watch; watch.elapsed() < std::chrono::milliseconds(1);) {
  }
}

double take_sample(const bench_case& timed_case, bool checked, result& outcome) {
  timed_case.prepare(checked);
  if (checked) {
    let_workers_sleep();
  }
  const stopwatch watch;
  timed_case.run();
  const double seconds = watch.elapsed().count();
  if (checked && !timed_case.verify()) {
    outcome.verified = false;
  }
  return timed_case.own_seconds ? timed_case.own_seconds() : seconds;
}

}  // namespace

std::size_t bench_run::size(std::size_t on_gpu, std::size_t on_host) const {
  return options_.size.value_or(on_host_backend() ? on_host : on_gpu);
}

int bench_run::repeat(int on_gpu, int on_host) const {
  return options_.repeat.value_or(on_host_backend() ? on_host : on_gpu);
}

std::string bench_run::managed_skipped() const {
  if (!detail::active_backend().properties(options_.device).has_concurrent_managed_access) {
    return "this GPU cannot migrate managed memory";
  }
  return options_.managed || on_host_backend() ? "" : "runs only with --managed";
}

std::vector<result> bench_run::measure(const workload& work, std::span<const bench_case> cases,
                                       int repeat) {
  constexpr int samples_per_round = 5;
  std::vector<result> outcomes;
  for (const bench_case& timed_case : cases) {
    outcomes.push_back({.suite = suite_,
                        .name = timed_case.name,
                        .work = work,
                        .verified = timed_case.skipped.empty(),
                        .skipped = timed_case.skipped});
  }
  const progress_bar progress(
      fmt::format("{} {} {}", work.variant, detail::format_byte_size(work.bytes), work.direction));
  for (int first = 0; first < repeat; first += samples_per_round) {
    progress.show(first, repeat);
    for (std::size_t index = 0; index < cases.size(); ++index) {
      if (!cases[index].skipped.empty()) {
        continue;
      }
      if (first == 0) {
        take_sample(cases[index], true, outcomes[index]);
      }
      let_workers_sleep();
      for (int sample = first; sample < std::min(first + samples_per_round, repeat); ++sample) {
        outcomes[index].samples.push_back(
            take_sample(cases[index], sample == repeat - 1, outcomes[index]));
      }
    }
  }
  results_.insert(results_.end(), outcomes.begin(), outcomes.end());
  return outcomes;
}

result bench_run::record(const std::string& name, const workload& work, std::vector<double> samples,
                         bool verified) {
  return results_.emplace_back(result{suite_, name, work, std::move(samples), verified});
}

void bench_run::skip(const std::string& name, const std::string& reason) {
  results_.push_back({.suite = suite_, .name = name, .work = {"", "none"}, .skipped = reason});
  if (!on_host_backend()) {
    fmt::print("Skipped {}, {}: {}\n", suite_, name, reason);
  }
}

void bench_run::note(const std::string& name, const std::string& variant, const std::string& unit,
                     double figure) {
  record(name, {variant, "none", 0, {unit}}, {figure}, true);
}

std::vector<row> bench_run::rows() const {
  std::vector<row> all;
  std::ranges::transform(results_, std::back_inserter(all), &result::as_row);
  return all;
}

}  // namespace ferry::tools
