#include "system/topology.hpp"

#include "system/cgroup.hpp"
#include "system/openmp.hpp"
#include "system/settings.hpp"

#include <ferry/error.hpp>

#include <hwloc.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <memory>

namespace ferry::detail {
namespace {

using bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

bitmap make_bitmap(const cpu_list& cpus = {}) {
  bitmap set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (set != nullptr) {
    for (const unsigned cpu : cpus) {
      hwloc_bitmap_set(set.get(), cpu);
    }
  }
  return set;
}

cpu_list list_of(hwloc_const_bitmap_t set) {
  cpu_list cpus;
  for (int cpu = hwloc_bitmap_first(set); cpu != -1; cpu = hwloc_bitmap_next(set, cpu)) {
    cpus.push_back(static_cast<unsigned>(cpu));
  }
  return cpus;
}

struct machine {
  hwloc_topology_t topology = nullptr;
  bitmap allowed = make_bitmap();

  machine() {
    if (allowed == nullptr || hwloc_topology_init(&topology) != 0) {
      throw out_of_memory("ferry: no memory to read the machine's topology");
    }
    // This component would move the calling thread to every CPU in turn, to run CPUID there.
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    if (hwloc_topology_load(topology) != 0) {
      hwloc_topology_destroy(topology);
      throw error("ferry: hwloc cannot read the machine's topology; check HWLOC_* variables");
    }
    // This is the union over all threads, since the calling one may be bound to a single core.
    if (hwloc_get_cpubind(topology, allowed.get(), HWLOC_CPUBIND_PROCESS) != 0) {
      hwloc_bitmap_fill(allowed.get());
    }
    const hwloc_const_cpuset_t in_cgroup = hwloc_topology_get_allowed_cpuset(topology);
    if (hwloc_bitmap_isincluded(in_cgroup, allowed.get()) == 0) {
      allow_openmp_places();
    }
    hwloc_bitmap_and(allowed.get(), allowed.get(), in_cgroup);
  }

  /// With OMP_PROC_BIND, OpenMP binds the main thread to one place as it starts, and later threads
  /// inherit that. Its places then are the only record of the CPUs that the process began with.
  void allow_openmp_places() const {
    const bitmap main_thread = make_bitmap();
    if (main_thread == nullptr ||
        hwloc_get_proc_cpubind(topology, getpid(), main_thread.get(), HWLOC_CPUBIND_THREAD) != 0) {
      return;
    }
    const std::vector<cpu_list> places = openmp_places();
    // Any other mask is the program's own choice, which stands.
    if (std::ranges::find(places, list_of(main_thread.get())) == places.end()) {
      return;
    }
    for (const cpu_list& place : places) {
      for (const unsigned cpu : place) {
        hwloc_bitmap_set(allowed.get(), cpu);
      }
    }
  }
};

// Never destroyed: workers outlive static destructors.
const machine& this_machine() {
  static const machine* const found = new machine();
  return *found;
}

/// Null if the system does not say which CPUs are next to the device.
bitmap allowed_near(const std::string& pci_address) {
  bitmap near = make_bitmap();
  const std::string listed = pci_attribute(pci_address, "local_cpulist");
  if (near != nullptr &&
      (listed.empty() || hwloc_bitmap_list_sscanf(near.get(), listed.c_str()) != 0 ||
       hwloc_bitmap_and(near.get(), near.get(), this_machine().allowed.get()) != 0)) {
    near.reset();
  }
  return near;
}

}  // namespace

int usable_cpus(const cpu_counts& counts) noexcept {
  // A launcher that binds its ranks has shared the machine out already: `allowed` is then smaller.
  int cpus = std::min(counts.allowed, counts.machine / counts.local_ranks);
  if (counts.quota) {
    cpus = static_cast<int>(std::min<double>(cpus, *counts.quota / counts.local_ranks));
  }
  return std::max(cpus, 1);
}

const cpu_counts& count_cpus() {
  static const cpu_counts counts{
      .machine = hwloc_bitmap_weight(hwloc_topology_get_allowed_cpuset(this_machine().topology)),
      .allowed = hwloc_bitmap_weight(this_machine().allowed.get()),
      .quota = read_cgroup_limits().cpus,
      .local_ranks = current_settings().local_ranks};
  return counts;
}

std::size_t usable_memory() {
  const auto installed = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return std::min(installed, read_cgroup_limits().memory_bytes.value_or(installed)) /
         static_cast<std::size_t>(current_settings().local_ranks);
}

std::vector<int> numa_nodes() {
  const cpu_list nodes = list_of(hwloc_topology_get_allowed_nodeset(this_machine().topology));
  return {nodes.begin(), nodes.end()};
}

bool place_on_node(int node, void* data, std::size_t bytes) {
  const bitmap set = make_bitmap({static_cast<unsigned>(node)});
  return set != nullptr &&
         hwloc_set_area_membind(this_machine().topology, data, bytes, set.get(), HWLOC_MEMBIND_BIND,
                                HWLOC_MEMBIND_BYNODESET | HWLOC_MEMBIND_STRICT) == 0;
}

std::optional<int> allowed_cpus_near(const std::string& pci_address) {
  const bitmap near = allowed_near(pci_address);
  return near == nullptr ? std::nullopt : std::optional(hwloc_bitmap_weight(near.get()));
}

std::string cpu_model() {
  hwloc_obj_t package = hwloc_get_obj_by_type(this_machine().topology, HWLOC_OBJ_PACKAGE, 0);
  const char* model =
      package == nullptr ? nullptr : hwloc_obj_get_info_by_name(package, "CPUModel");
  return model == nullptr ? "unknown CPU" : model;
}

cpu_list cpus_near(const std::string& pci_address, int at_least) {
  const bitmap near = allowed_near(pci_address);
  const bool enough = near != nullptr && hwloc_bitmap_weight(near.get()) >= std::max(at_least, 1);
  return list_of(enough ? near.get() : this_machine().allowed.get());
}

void bind_this_thread(const cpu_list& cpus) {
  if (const bitmap set = make_bitmap(cpus)) {
    hwloc_set_cpubind(this_machine().topology, set.get(), HWLOC_CPUBIND_THREAD);
  }
}

void prefer_memory_near(const cpu_list& cpus, void* data, std::size_t bytes) {
  if (const bitmap set = make_bitmap(cpus); set != nullptr && numa_nodes().size() > 1) {
    // Without HWLOC_MEMBIND_STRICT this is a preference, so a full node is no failure.
    hwloc_set_area_membind(this_machine().topology, data, bytes, set.get(), HWLOC_MEMBIND_BIND, 0);
  }
}

std::string pci_attribute(const std::string& pci_address, const std::string& name) {
  std::string folder = pci_address;
  std::ranges::transform(folder, folder.begin(), [](unsigned char letter) {
    return static_cast<char>(std::tolower(letter));
  });
  std::ifstream file("/sys/bus/pci/devices/" + folder + "/" + name);
  std::string line;
  std::getline(file, line);
  return line;
}

}  // namespace ferry::detail
