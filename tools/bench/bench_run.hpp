#pragma once

#include "bench/result.hpp"

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace ferry::tools {

struct bench_options {
  std::optional<std::size_t> size = {};
  std::optional<int> repeat = {};
  int device = 0;
  bool managed = false;
  /// Shortens the suite, for a run of all the suites that must fit in three minutes.
  bool brief = false;
  /// Where the file suite writes.
  std::string folder = ".";
};

/// One implementation of a workload. Only `run` is timed, by the wall clock, so it must wait for
/// its work to finish.
struct bench_case {
  std::string name;
  std::function<void()> run = {};
  /// Runs before every sample. If `checked` is true, the sample will be verified, and this must
  /// also poison the destination.
  std::function<void(bool checked)> prepare = [](bool /*checked*/) {};
  /// Runs after a checked sample, and returns whether the output is correct.
  std::function<bool()> verify = {};
  /// The reason why the case cannot run. Empty if it can.
  std::string skipped = {};
  /// If set, gives the duration of the last `run` in place of the wall clock.
  std::function<double()> own_seconds = {};
};

/// One run of a suite: its options, and the results so far.
class bench_run {
 public:
  bench_run(std::string suite, bench_options options)
      : suite_(std::move(suite)), options_(std::move(options)) {}

  [[nodiscard]] const bench_options& options() const noexcept { return options_; }

  // These return the user's option, or else the default for the back end in use.
  [[nodiscard]] std::size_t size(std::size_t on_gpu, std::size_t on_host) const;
  [[nodiscard]] int repeat(int on_gpu, int on_host) const;

  /// The reason why cases on managed memory are skipped. Empty if they run.
  [[nodiscard]] std::string managed_skipped() const;

  /// Takes `repeat` samples of each case, and records and returns the results. The cases alternate
  /// every few samples, so that drift in the machine affects them equally. The warm-up and the last
  /// sample of each case are verified.
  std::vector<result> measure(const workload& work, std::span<const bench_case> cases, int repeat);

  /// Records samples that the caller has taken itself.
  result record(const std::string& name, const workload& work, std::vector<double> samples,
                bool verified);

  /// Records and prints the reason for skipping a case that appears in no table.
  void skip(const std::string& name, const std::string& reason);

  /// Records a figure that is not a timing.
  void note(const std::string& name, const std::string& variant, const std::string& unit,
            double figure);

  [[nodiscard]] std::vector<row> rows() const;

 private:
  std::string suite_;
  bench_options options_;
  std::vector<result> results_;
};

}  // namespace ferry::tools
