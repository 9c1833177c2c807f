#pragma once

#include "doctor/facts.hpp"

#include <algorithm>
#include <chrono>
#include <functional>
#include <span>

namespace ferry::tools {

/// Whether a GPU's utilisation shows work, rather than a display or monitoring.
[[nodiscard]] inline bool looks_busy(const nvml::gpu_load& load) {
  constexpr int idle_percent = 10;
  return load.busy_percent > idle_percent;
}

/// Sets each GPU's `others` from `sample`, which takes a device's number.
///
/// NVML's utilisation covers its last whole period, of up to a second, so it still shows a program
/// that ended two seconds ago. A GPU that looks busy with no process is therefore sampled again
/// for that long. If it stays busy, the work is real: a container hides other containers'
/// processes.
inline void sample_other_load(std::span<gpu_facts> gpus,
                              const std::function<nvml::gpu_load(int)>& sample,
                              const std::function<void(std::chrono::milliseconds)>& sleep) {
  constexpr std::chrono::milliseconds interval{250};
  constexpr std::chrono::milliseconds longest_wait{2250};
  const auto may_be_stale = [](const gpu_facts& gpu) {
    return looks_busy(gpu.others) && gpu.others.processes.value_or(0) == 0;
  };
  for (gpu_facts& gpu : gpus) {
    gpu.others = sample(gpu.device);
  }
  for (std::chrono::milliseconds waited{};
       waited < longest_wait && std::ranges::any_of(gpus, may_be_stale); waited += interval) {
    sleep(interval);
    for (gpu_facts& gpu : gpus) {
      if (may_be_stale(gpu)) {
        gpu.others = sample(gpu.device);
      }
    }
  }
}

}  // namespace ferry::tools
