#pragma once

#include "bench/bench_run.hpp"
#include "bench/data.hpp"
#include "bench/peers.hpp"

#include <ferry/array.hpp>
#include <ferry/fill.hpp>

#include <limits>
#include <string>

namespace ferry::tools {

/// Random vectors to add, in ordinary memory and on the GPU.
struct addends {
  explicit addends(std::size_t length)
      : count(length), a(random_floats(count)), b(random_floats(count)), c(random_floats(count)) {
    peers::memcpy(a.get(), gpu_a.data(), bytes());
    peers::memcpy(b.get(), gpu_b.data(), bytes());
  }

  [[nodiscard]] std::size_t bytes() const { return count * sizeof(float); }

  /// A contender whose `run` leaves the sum in the `c` on the GPU, or else on the host.
  [[nodiscard]] contender adder(const std::string& name, bool writes_gpu,
                                std::function<void()> run) {
    const auto spoil = [this, writes_gpu](bool checked) {
      if (checked) {
        fill(std::span(writes_gpu ? gpu_c.data() : c.get(), count),
             std::numeric_limits<float>::quiet_NaN());
      }
    };
    const auto verify = [this, writes_gpu] {
      if (writes_gpu) {
        peers::memcpy(gpu_c.data(), c.get(), bytes());
      }
      return holds_for_all(count, [this](std::size_t at) { return c[at] == a[at] + b[at]; });
    };
    return {name, std::move(run), spoil, verify};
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
