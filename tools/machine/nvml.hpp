#pragma once

#include "machine/pcie.hpp"

#include <optional>
#include <string>

/// NVIDIA's management library, loaded if it is there. It is only ever read.
namespace ferry::tools::nvml {

struct gpu_load {
  /// Those with a context on the GPU, this one included.
  std::optional<int> processes;
  std::optional<int> busy_percent;
};

[[nodiscard]] link_state link_of(const std::string& pci_address);
[[nodiscard]] gpu_load load_of(const std::string& pci_address);

}  // namespace ferry::tools::nvml
