#pragma once

#include "bench/probes.hpp"

#include <ferry/array.hpp>

#include <cstdint>
#include <vector>

namespace ferry::tools {

/// Samples of a probe, and whether every one left what the host works out.
struct bandwidth_samples {
  std::size_t bytes = 0;
  /// By the wall clock, and the same in cycles of the GPU.
  std::vector<double> seconds = {}, cycles = {};
  bool verified = true;
};

/// Of one access.
struct latency_samples {
  std::vector<double> cycles = {}, nanoseconds = {};
  bool verified = true;
};

/// Runs the probes on the current GPU.
class prober {
 public:
  explicit prober(int samples);

  /// Brings an idle GPU's clocks up.
  void warm_up();

  /// Reads a table that fits a cache over and over, for some milliseconds a sample.
  [[nodiscard]] bandwidth_samples reread(probes::path way, probes::table source,
                                         probes::walk where);

  /// Reads through a table of `bytes`, a power of two, without touching any byte twice.
  [[nodiscard]] bandwidth_samples read_once(probes::path way, const std::byte* data,
                                            std::size_t bytes, std::uint32_t thread_stride,
                                            std::uint32_t shift = 0);

  [[nodiscard]] latency_samples chase_on_chip(probes::path way, std::uint32_t thread_stride);

  /// Overwrites `bytes` of `data` with one cycle through its lines, in random order.
  [[nodiscard]] latency_samples chase_lines(probes::path way, std::byte* data, std::size_t bytes);

  [[nodiscard]] std::uint32_t threads() const noexcept { return blocks_ * probes::block_threads; }

  /// A table of up to 4 GiB, as far as the GPU has room.
  [[nodiscard]] static device_array<std::byte> large_table();

  /// By the memory's clock and width, in GB/s. 0 if the GPU does not report them.
  [[nodiscard]] static double rated_memory_rate();

 private:
  [[nodiscard]] double launch(probes::path way, probes::table source, const probes::walk& where);
  [[nodiscard]] bandwidth_samples sample(probes::path way, probes::table source,
                                         const probes::walk& where);
  [[nodiscard]] probes::reading last_reading() const;

  int samples_;
  unsigned blocks_;
  device_array<probes::reading> result_{1};
};

}  // namespace ferry::tools
