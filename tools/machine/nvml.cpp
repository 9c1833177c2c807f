#include "machine/nvml.hpp"

#include <dlfcn.h>

#include <array>

namespace ferry::tools::nvml {
namespace {

constexpr int success = 0;
constexpr int insufficient_size = 7;

/// Calls an NVML function by name. The prototype comes from the arguments, so that the build does
/// not need NVML's header.
template <class... Args>
int call(const char* name, Args... args) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  return function == nullptr ? -1 : reinterpret_cast<int (*)(Args...)>(function)(args...);
}

void* handle_of(const std::string& pci_address) {
  static const bool started = call("nvmlInit_v2") == success;
  void* handle = nullptr;
  return started && !pci_address.empty() &&
                 call("nvmlDeviceGetHandleByPciBusId_v2", pci_address.c_str(), &handle) == success
             ? handle
             : nullptr;
}

std::optional<int> positive(const char* name, void* gpu, unsigned largest) {
  unsigned value = 0;
  return gpu != nullptr && call(name, gpu, &value) == success && value > 0 && value <= largest
             ? std::optional(static_cast<int>(value))
             : std::nullopt;
}

std::optional<int> generation(const char* name, void* gpu) { return positive(name, gpu, 9); }

std::optional<pcie_link> link(const char* generation_call, const char* width_call, void* gpu) {
  const std::optional<int> speed = generation(generation_call, gpu);
  const std::optional<int> width = positive(width_call, gpu, 32);
  return speed && width ? std::optional(pcie_link{*speed, *width}) : std::nullopt;
}

}  // namespace

link_state link_of(const std::string& pci_address) {
  void* gpu = handle_of(pci_address);
  return {link("nvmlDeviceGetCurrPcieLinkGeneration", "nvmlDeviceGetCurrPcieLinkWidth", gpu),
          link("nvmlDeviceGetGpuMaxPcieLinkGeneration", "nvmlDeviceGetMaxPcieLinkWidth", gpu),
          generation("nvmlDeviceGetMaxPcieLinkGeneration", gpu)};
}

gpu_load load_of(const std::string& pci_address) {
  gpu_load load;
  void* gpu = handle_of(pci_address);
  if (gpu == nullptr) {
    return load;
  }
  // Given no buffer for the list of processes, NVML reports only its length.
  unsigned count = 0;
  if (const int status =
          call("nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count, static_cast<void*>(nullptr));
      status == success || status == insufficient_size) {
    load.processes = static_cast<int>(count);
  }
  std::array<unsigned, 2> kernels_and_memory{};
  if (call("nvmlDeviceGetUtilizationRates", gpu, kernels_and_memory.data()) == success) {
    load.busy_percent = static_cast<int>(kernels_and_memory[0]);
  }
  return load;
}

}  // namespace ferry::tools::nvml
