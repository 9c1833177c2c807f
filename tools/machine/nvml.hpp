#pragma once

#include "machine/pcie.hpp"

#include <optional>
#include <string>

/// Read-only queries to NVIDIA's management library, which is loaded at run time if it is
/// installed.
namespace ferry::tools::nvml {

struct gpu_load {
  /// The number of processes with a context on the GPU, this one included.
  std::optional<int> processes;
  std::optional<int> busy_percent;
};

[[nodiscard]] link_state link_of(const std::string& pci_address);
[[nodiscard]] gpu_load load_of(const std::string& pci_address);

}  // namespace ferry::tools::nvml
