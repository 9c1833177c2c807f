#pragma once

#include <optional>
#include <string>

namespace ferry::tools {

struct pcie_link {
  int generation;
  int width;

  /// The bandwidth in one direction, before packet overhead, in GB/s.
  [[nodiscard]] double raw_rate() const {
    const double lane = generation <= 2 ? 0.25 * generation : 0.985 * (1 << (generation - 3));
    return lane * width;
  }
  [[nodiscard]] std::string name() const {
    return "PCIe " + std::to_string(generation) + " x" + std::to_string(width);
  }
};

struct link_state {
  /// An idle GPU lowers its generation, so this means something only under load.
  std::optional<pcie_link> now;
  /// The best that the GPU can do.
  std::optional<pcie_link> best;
  /// The best that its slot allows. A virtual machine often hides these.
  std::optional<int> slot_generation;
  std::optional<int> slot_width = {};
};

}  // namespace ferry::tools
