#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace ferry::detail {

struct cpu_counts {
  /// The CPUs of the machine, or of the container.
  int machine = 1;
  /// Those in the process's affinity mask, before OpenMP narrowed it.
  int allowed = 1;
  /// The cgroup's quota, in CPUs.
  std::optional<double> quota;
  int local_ranks = 1;
};

/// How many CPUs this process can keep busy without taking another's.
[[nodiscard]] int usable_cpus(const cpu_counts& counts) noexcept;

[[nodiscard]] const cpu_counts& count_cpus();

/// The memory that this process may use: the machine's or its cgroup's, shared among the ranks.
[[nodiscard]] std::size_t usable_memory();

/// By their operating-system numbers.
[[nodiscard]] std::vector<int> numa_nodes();

/// Makes the pages of a range come from one node. False if the system refuses.
[[nodiscard]] bool place_on_node(int node, void* data, std::size_t bytes);

/// How many of the allowed CPUs are next to a PCI device, if the system says which are.
[[nodiscard]] std::optional<int> allowed_cpus_near(const std::string& pci_address);

[[nodiscard]] std::string cpu_model();

/// CPUs by their operating-system numbers, in ascending order.
using cpu_list = std::vector<unsigned>;

/// The allowed CPUs next to a PCI device, or all the allowed ones if it has fewer than `at_least`.
[[nodiscard]] cpu_list cpus_near(const std::string& pci_address, int at_least);

// Placement affects only speed, so these ignore a refusal.
void bind_this_thread(const cpu_list& cpus);
void prefer_memory_near(const cpu_list& cpus, void* data, std::size_t bytes);

/// A line of the device's sysfs entry, such as "current_link_speed"; empty if there is none.
[[nodiscard]] std::string pci_attribute(const std::string& pci_address, const std::string& name);

}  // namespace ferry::detail
