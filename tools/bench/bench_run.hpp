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
  /// As one suite of many, which together have three minutes.
  bool brief = false;
  /// Where the file suite writes.
  std::string folder = ".";
};

/// One way of doing a workload. Only `run` is timed, by the wall clock, and it waits for its work.
struct contender {
  std::string name;
  std::function<void()> run = {};
  /// Before every sample. `checked` asks for the destination to be spoiled too.
  std::function<void(bool checked)> prepare = [](bool /*checked*/) {};
  /// After a checked sample.
  std::function<bool()> verify = {};
  /// Why it cannot run, if it cannot.
  std::string skipped = {};
  /// What the last `run` took, for the one contender that is there to check the wall clock.
  std::function<double()> own_seconds = {};
};

/// One run of a suite: its options, and the results so far.
class bench_run {
 public:
  bench_run(std::string suite, bench_options options)
      : suite_(std::move(suite)), options_(std::move(options)) {}

  [[nodiscard]] const bench_options& options() const noexcept { return options_; }

  // What the user asked for, or else the default of the back end in use.
  [[nodiscard]] std::size_t size(std::size_t on_gpu, std::size_t on_host) const;
  [[nodiscard]] int repeat(int on_gpu, int on_host) const;

  /// Why managed memory is left out, or nothing if it is not.
  [[nodiscard]] std::string managed_skipped() const;

  /// Times the contenders in alternating turns, so that a drift in the machine hits all alike.
  /// The warm-up and the last sample of each are verified.
  std::vector<result> race(const workload& work, std::span<const contender> contenders, int repeat);

  /// Keeps samples that were taken some other way.
  result record(const std::string& name, const workload& work, std::vector<double> samples,
                bool verified);

  /// Keeps and prints why a case that has no table cannot run.
  void skip(const std::string& name, const std::string& reason);

  /// Keeps a figure that is no timing.
  void note(const std::string& name, const std::string& variant, const std::string& unit,
            double figure);

  [[nodiscard]] std::vector<row> rows() const;

 private:
  std::string suite_;
  bench_options options_;
  std::vector<result> results_;
};

}  // namespace ferry::tools
