#pragma once

#include "bench/baseline.hpp"
#include "bench/bench_run.hpp"
#include "bench/data.hpp"

#include <ferry/array.hpp>
#include <ferry/fill.hpp>

#include <limits>
#include <string>

namespace ferry::tools {

/// Random vectors to add, in ordinary memory and on the GPU.
struct add_operands {
  explicit add_operands(std::size_t length)
      : count(length), a(random_floats(count)), b(random_floats(count)), c(random_floats(count)) {
    baseline::memcpy(a.get(), gpu_a.data(), bytes());
    baseline::memcpy(b.get(), gpu_b.data(), bytes());
  }

  [[nodiscard]] std::size_t bytes() const { return count * sizeof(float); }

  /// Makes a case from `run`, which must leave the sum in `gpu_c` if `writes_gpu`, or else in `c`.
  [[nodiscard]] bench_case add_case(const std::string& name, bool writes_gpu,
                                    std::function<void()> run) {
    const auto poison = [this, writes_gpu](bool checked) {
      if (checked) {
        fill(std::span(writes_gpu ? gpu_c.data() : c.get(), count),
             std::numeric_limits<float>::quiet_NaN());
      }
    };
    const auto verify = [this, writes_gpu] {
      if (writes_gpu) {
        baseline::memcpy(gpu_c.data(), c.get(), bytes());
      }
      return holds_for_all(count, [this](std::size_t at) { return c[at] == a[at] + b[at]; });
    };
    return {name, std::move(run), poison, verify};
  }

  std::size_t count;
  std::unique_ptr<float[]> a;
  std::unique_ptr<float[]> b;
  std::unique_ptr<float[]> c;
  device_array<float> gpu_a{count};
  device_array<float> gpu_b{count};
  device_array<float> gpu_c{count};
};

}  // namespace ferry::tools
