#include "cli/machine.hpp"

#include "backend/backend.hpp"
#include "system/topology.hpp"

#include <ferry/version.hpp>

#include <fmt/core.h>
#include <sys/utsname.h>

#include <cmath>
#include <cstdlib>
#include <fstream>

namespace ferry::tools {
namespace {

/// sysfs gives a rate such as "32.0 GT/s PCIe", which doubles with each generation from the third.
std::string describe_link(const std::string& rate, const std::string& width) {
  const double transfers = std::strtod(rate.c_str(), nullptr);
  if (transfers <= 0 || width.empty() || width == "0") {
    return "";
  }
  const long generation =
      transfers < 8 ? std::lround(transfers / 2.5) : std::lround(std::log2(transfers));
  return fmt::format("PCIe {} x{}", generation, width);
}

}  // namespace

std::string version() {
  return fmt::format("{}.{}.{}", FERRY_VERSION_MAJOR, FERRY_VERSION_MINOR, FERRY_VERSION_PATCH);
}

std::string host_name() {
  utsname names{};
  return uname(&names) == 0 ? names.nodename : "unknown";
}

std::string driver_version(int device) {
  if (on_host_backend()) {
    return "none";
  }
  const int cuda = detail::active_backend().properties(device).driver_cuda_version;
  const std::string supports = fmt::format("CUDA {}.{}", cuda / 1000, cuda % 1000 / 10);
  std::string release;
  std::ifstream("/sys/module/nvidia/version") >> release;
  return release.empty() ? supports : fmt::format("{} ({})", release, supports);
}

std::string link_of(int device) {
  const std::string& address = detail::active_backend().properties(device).pci_address;
  const auto read = [&](const std::string& which) {
    return describe_link(detail::pci_attribute(address, which + "_link_speed"),
                         detail::pci_attribute(address, which + "_link_width"));
  };
  const std::string now = read("current");
  const std::string best = read("max");
  if (now.empty()) {
    return "not reported by the system";
  }
  return now == best || best.empty() ? now : fmt::format("{} now, {} at most", now, best);
}

bool on_host_backend() { return detail::active_backend().kind() == detail::backend_kind::host; }

std::string hardware_note(int device) {
  return on_host_backend() ? "host back end: these figures are a CPU's, not a GPU's"
                           : detail::active_backend().properties(device).name;
}

}  // namespace ferry::tools
