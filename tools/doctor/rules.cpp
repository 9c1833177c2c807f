#include "doctor/rules.hpp"

#include "doctor/other_load.hpp"
#include "results/figures.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace ferry::tools {
namespace {

// The fractions of the specified rates that healthy hardware reaches.
constexpr double usual_link_share = 0.8;
constexpr double usual_memory_share = 0.85;
constexpr double usual_ferry_share = 0.75;
// A rate below the first fraction of the usual is a finding, and below the second a serious one.
constexpr double slow_share = 0.75;
constexpr double broken_share = 0.5;
/// The rate at which one thread packs staging buffers, in GB/s.
constexpr double thread_rate = 7;

constexpr const char* unknown = "unknown";

std::string rate_text(const std::optional<double>& rate, double share = 1) {
  return rate ? format_figure(*rate * share) + " GB/s" : unknown;
}

class gpu_rules {
 public:
  gpu_rules(const gpu_facts& gpu, const machine_facts& machine, diagnosis& found)
      : gpu_(gpu), machine_(machine), found_(found), link_(gpu.link) {
    // A GPU on NVLink, or in some virtual machines, reports a PCIe link that its data does not use.
    if (link_.now && std::max(gpu.pinned_up, gpu.pinned_down) > 1.05 * link_.now->raw_rate()) {
      link_ = {};
    }
  }

  void apply() {
    read("model", gpu_.name, "");
    if (gpu_.failure) {
      find("gpu-failed", true, 1, *gpu_.failure + ".",
           "Look for Xid errors in dmesg, and check the compute mode in nvidia-smi.");
    }
    if (gpu_.no_room) {
      find("not-measured", false, 0,
           fmt::format("There was no room to measure it: {}.", *gpu_.no_room),
           "Run the doctor with 2 GiB of host memory, and before the job fills the GPU.");
    }
    check_load();
    check_training();
    check_link_rate();
    check_memory_rate();
    check_placement();
  }

 private:
  void read(std::string what, std::string value, std::string expected) {
    found_.readings.push_back({subject_, std::move(what), std::move(value), std::move(expected)});
  }

  void find(std::string id, bool serious, double cost, std::string evidence, std::string remedy) {
    found_.findings.push_back(
        {std::move(id), subject_, serious, cost, std::move(evidence), std::move(remedy)});
  }

  [[nodiscard]] bool shared() const { return gpu_.others.processes > 0 || looks_busy(gpu_.others); }

  void check_load() {
    const auto [processes, busy] = gpu_.others;
    const std::string load =
        fmt::format("{} process(es), {} busy", processes ? std::to_string(*processes) : unknown,
                    busy ? fmt::format("{}%", *busy) : unknown);
    read("other load", processes || busy ? load : unknown, "none");
    if (shared()) {
      find("gpu-busy", false, std::max(busy.value_or(0) / 200.0, 0.02),
           fmt::format("Other work is on the GPU ({}), which also lowers these figures.", load),
           "Find it with nvidia-smi; end it, or choose another GPU with CUDA_VISIBLE_DEVICES.");
    }
  }

  void check_training() {
    read("link under load", link_.now ? link_.now->name() : unknown,
         link_.best ? link_.best->name() : unknown);
    if (!link_.now || !link_.best) {
      return;
    }
    const pcie_link now = *link_.now;
    const pcie_link best = *link_.best;
    const std::string evidence =
        fmt::format("Under load the link is {}, and the GPU has {}.", now.name(), best.name());
    // A link below the GPU's best is a fault only if its slot is known to allow more. Clouds, for
    // one, put 16-lane cards in 8-lane slots.
    const auto find_shortfall = [&](std::string id, double cost, int used,
                                    std::optional<int> slot_allows, const char* repair,
                                    const char* upgrade) {
      const bool faulty = slot_allows > used;
      const char* slot = faulty        ? " Its slot allows more."
                         : slot_allows ? " Its slot allows no more."
                                       : " What its slot allows is unknown.";
      find(std::move(id), faulty, cost, evidence + slot,
           faulty        ? repair
           : slot_allows ? upgrade
                         : "This is usual in a cloud. On your own machine, look the slot up in the "
                           "board's manual, and reseat the card if it should allow more.");
    };
    if (now.width < best.width) {
      find_shortfall(
          "link-width", 1 - static_cast<double>(now.width) / best.width, now.width,
          link_.slot_width,
          "Reseat the card and its riser, and check that the slot has all its lanes to itself.",
          "Move the card to a wider slot, if the machine has one.");
    }
    if (now.generation < best.generation) {
      find_shortfall("link-generation",
                     1 - pcie_link{now.generation, best.width}.raw_rate() / best.raw_rate(),
                     now.generation, link_.slot_generation,
                     "Check the slot's speed in the firmware, and reseat the card and its riser.",
                     "Move the card to a faster slot, if the machine has one.");
    }
  }

  /// Another program's work can explain a low rate, so a busy GPU's rates prove no fault.
  void find_if_slow(std::string id, const std::string& what, const std::optional<double>& rate,
                    const std::optional<double>& usual, std::string remedy) {
    if (rate && usual && *rate < slow_share * *usual) {
      find(
          std::move(id), *rate < broken_share * *usual && !shared(), 1 - *rate / *usual,
          fmt::format("{} reach {}, and should reach {}.", what, rate_text(rate), rate_text(usual)),
          std::move(remedy));
    }
  }

  void check_link_rate() {
    std::optional<double> usual = {};
    if (link_.now) {
      usual = usual_link_share * link_.now->raw_rate();
    }
    read("pinned up", rate_text(gpu_.pinned_up), rate_text(usual));
    read("pinned down", rate_text(gpu_.pinned_down), rate_text(usual));
    read("ferry up, pageable", rate_text(gpu_.ferry_up),
         rate_text(gpu_.pinned_up, usual_ferry_share));
    read("ferry down, pageable", rate_text(gpu_.ferry_down),
         rate_text(gpu_.pinned_down, usual_ferry_share));
    const bool up = gpu_.pinned_up <= gpu_.pinned_down;
    find_if_slow("link-slow", up ? "Pinned uploads" : "Pinned downloads",
                 up ? gpu_.pinned_up : gpu_.pinned_down, usual,
                 "Look in lspci -tv for a slower or shared switch above the GPU, check the IOMMU's "
                 "mode, and run ferry bench numa.");
  }

  void check_memory_rate() {
    std::optional<double> usual = gpu_.rated_memory_rate;
    if (usual) {
      *usual *= usual_memory_share;
    }
    read("GPU memory reads", rate_text(gpu_.memory_rate), rate_text(usual));
    find_if_slow("gpu-memory-slow", "Reads of GPU memory", gpu_.memory_rate, usual,
                 "Look for throttling and memory errors in nvidia-smi -q.");
  }

  void check_placement() {
    const std::optional<int> near =
        machine_.numa_nodes == 1 ? machine_.cpus.allowed : gpu_.allowed_cpus_near;
    read("allowed CPUs on its node", near ? std::to_string(*near) : unknown, "some");
    if (near == 0) {
      // Crossing between sockets typically costs about this much.
      constexpr double cost = 0.25;
      find("numa-far", false, cost,
           "None of the CPUs that this process may use is next to the GPU.",
           "Bind the process to the node that nvidia-smi topo -m shows, with numactl or the "
           "launcher.");
    }
  }

  const gpu_facts& gpu_;
  const machine_facts& machine_;
  diagnosis& found_;
  link_state link_;
  std::string subject_ = fmt::format("GPU {}", gpu_.device);
};

void check_gpu_count(const machine_facts& machine, diagnosis& found) {
  const int expected = machine.expected_gpus.value_or(1);
  found.readings.push_back(
      {"host", "GPUs", std::to_string(machine.visible_gpus), fmt::format("at least {}", expected)});
  const char* remedy =
      "Check nvidia-smi, CUDA_VISIBLE_DEVICES, FERRY_BACKEND and the job's allocation; dmesg shows "
      "a GPU that has dropped off the bus. A machine with NVSwitch needs its fabric manager "
      "running.";
  if (machine.visible_gpus == 0) {
    const std::string cause = machine.why_no_gpu ? fmt::format(" ({})", *machine.why_no_gpu) : "";
    found.findings.push_back(
        {"no-gpu", "host", true, 1, "No GPU is in reach of this process" + cause + ".", remedy});
  } else if (machine.visible_gpus < expected) {
    found.findings.push_back({"missing-gpus", "host", true,
                              1 - static_cast<double>(machine.visible_gpus) / expected,
                              fmt::format("This process sees {} GPU(s) of the {} expected.",
                                          machine.visible_gpus, expected),
                              remedy});
  }
}

/// Checks that there are enough CPUs to saturate the link, and then that host memory is fast
/// enough.
void check_host_throughput(const machine_facts& machine, diagnosis& found) {
  std::optional<double> link;
  for (const gpu_facts& gpu : machine.gpus) {
    link = std::max(link, gpu.pinned_up);
  }
  const detail::cpu_counts& cpus = machine.cpus;
  const int usable = detail::usable_cpus(cpus);
  // Eight threads saturate PCIe 5, and a faster link does not call for more.
  const int needed = link ? std::min(static_cast<int>(std::ceil(*link / thread_rate)), 8) : 0;
  found.readings.push_back({"host", "usable CPUs", std::to_string(usable),
                            link ? fmt::format("at least {}", needed) : unknown});
  found.readings.push_back(
      {"host", "host memory copy", rate_text(machine.host_copy_rate), rate_text(link)});
  if (usable < needed) {
    const bool by_quota =
        usable < detail::usable_cpus({cpus.machine, cpus.allowed, {}, cpus.local_ranks});
    found.findings.push_back(
        {by_quota ? "cpu-quota" : "few-cpus", "host", false,
         1 - static_cast<double>(usable) / needed,
         fmt::format("Filling the link from pageable memory takes about {} CPUs, and this process "
                     "has {} ({} in the machine, {} allowed, {}, {} local rank(s)).",
                     needed, usable, cpus.machine, cpus.allowed,
                     cpus.quota ? fmt::format("a quota of {:g}", *cpus.quota) : "no quota",
                     cpus.local_ranks),
         by_quota ? "Raise the container's CPU limit, or keep the data in pinned memory."
                  : "Give it more (srun --cpus-per-task, mpirun --bind-to, taskset), or keep the "
                    "data in pinned memory."});
  } else if (link && machine.host_copy_rate && *machine.host_copy_rate < 0.9 * *link) {
    found.findings.push_back(
        {"host-memory-slow", "host", false, 1 - *machine.host_copy_rate / *link,
         fmt::format("Host memory copies at {}, below the link's {}.",
                     rate_text(machine.host_copy_rate), rate_text(link)),
         "Check that every memory channel has a module and that nothing else loads the machine, "
         "or keep the data in pinned memory."});
  }
}

void check_huge_pages(const machine_facts& machine, diagnosis& found) {
  found.readings.push_back(
      {"host", "huge pages", machine.huge_page_mode.value_or(unknown), "always or madvise"});
  if (machine.huge_page_mode == "never") {
    // Without huge pages a few operations run at half speed, and the rest are unaffected.
    constexpr double cost = 0.1;
    found.findings.push_back(
        {"huge-pages-off", "host", false, cost,
         "Transparent huge pages are off, which slows pinning and downloads into new memory.",
         "As root: echo madvise > /sys/kernel/mm/transparent_hugepage/enabled."});
  }
}

}  // namespace

diagnosis diagnose(const machine_facts& machine) {
  diagnosis found;
  check_gpu_count(machine, found);
  check_host_throughput(machine, found);
  check_huge_pages(machine, found);
  for (const gpu_facts& gpu : machine.gpus) {
    gpu_rules(gpu, machine, found).apply();
  }
  std::ranges::stable_sort(found.findings, std::greater(), &finding::cost);
  return found;
}

}  // namespace ferry::tools
