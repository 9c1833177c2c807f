#pragma once

#include "bench/probes.hpp"

#include <ferry/array.hpp>

#include <cstdint>
#include <vector>

namespace ferry::tools {

/// The samples of a bandwidth probe. `verified` says whether every checksum matched the host's.
struct bandwidth_samples {
  std::size_t bytes = 0;
  /// Each sample's duration, in wall-clock seconds and in GPU cycles.
  std::vector<double> seconds = {}, cycles = {};
  bool verified = true;
};

/// The samples of a latency probe, each the average time of one access.
struct latency_samples {
  std::vector<double> cycles = {}, nanoseconds = {};
  bool verified = true;
};

/// Runs the probes on the current GPU.
class probe_runner {
 public:
  explicit probe_runner(int samples);

  /// Brings an idle GPU's clocks up.
  void warm_up();

  /// Reads a table that fits a cache over and over, for some milliseconds a sample.
  [[nodiscard]] bandwidth_samples reread(probes::access_path way, probes::table source,
                                         probes::read_pattern where);

  /// Reads through a table of `bytes`, a power of two, without touching any byte twice.
  [[nodiscard]] bandwidth_samples read_once(probes::access_path way, const std::byte* data,
                                            std::size_t bytes, std::uint32_t thread_stride,
                                            std::uint32_t shift = 0);

  [[nodiscard]] latency_samples chase_on_chip(probes::access_path way, std::uint32_t thread_stride);

  /// Overwrites `bytes` of `data` with a random cycle through its cache lines, and times a pointer
  /// chase along it.
  [[nodiscard]] latency_samples chase_lines(probes::access_path way, std::byte* data,
                                            std::size_t bytes);

  [[nodiscard]] std::uint32_t threads() const noexcept { return blocks_ * probes::block_threads; }

  /// Allocates and fills a table of up to 4 GiB, or less if the GPU lacks room.
  [[nodiscard]] static device_array<std::byte> large_table();

  /// The peak bandwidth that the memory's clock and bus width imply, in GB/s. It is 0 if the GPU
  /// does not report them.
  [[nodiscard]] static double rated_memory_rate();

 private:
  [[nodiscard]] double launch(probes::access_path way, probes::table source,
                              const probes::read_pattern& where);
  [[nodiscard]] bandwidth_samples sample(probes::access_path way, probes::table source,
                                         const probes::read_pattern& where);
  [[nodiscard]] probes::kernel_output last_output() const;

  int samples_;
  unsigned blocks_;
  device_array<probes::kernel_output> result_{1};
};

}  // namespace ferry::tools
