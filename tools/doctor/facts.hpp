#pragma once

#include "machine/nvml.hpp"
#include "machine/pcie.hpp"
#include "system/topology.hpp"

#include <optional>
#include <string>
#include <vector>

// What the doctor has read or measured. An empty value could not be read. Rates are in GB/s.
namespace ferry::tools {

struct gpu_facts {
  int device = 0;
  std::string name = {};
  /// What stopped the measurements: a fault, or a lack of memory.
  std::optional<std::string> failure = {}, no_room = {};
  link_state link = {};
  /// The GPU's load before the doctor started its own work.
  nvml::gpu_load others = {};
  std::optional<int> allowed_cpus_near = {};
  std::optional<double> pinned_up = {}, pinned_down = {}, ferry_up = {}, ferry_down = {};
  std::optional<double> memory_rate = {}, rated_memory_rate = {};
};

struct machine_facts {
  int visible_gpus = 0;
  std::optional<int> expected_gpus = {};
  /// CUDA's reason, if it could not start.
  std::optional<std::string> why_no_gpu = {};
  /// The GPUs that this process checked.
  std::vector<gpu_facts> gpus = {};
  detail::cpu_counts cpus = {};
  std::size_t numa_nodes = 1;
  /// The rate of a copy within host memory, using all of ferry's threads.
  std::optional<double> host_copy_rate = {};
  std::optional<std::string> huge_page_mode = {};
};

}  // namespace ferry::tools
