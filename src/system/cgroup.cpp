#include "system/cgroup.hpp"

#include <algorithm>
#include <fstream>

namespace ferry::detail {
namespace {

template <class Number>
void tighten(std::optional<Number>& limit, Number candidate) {
  limit = std::min(limit.value_or(candidate), candidate);
}

// "No limit" is written as "max" or -1, and neither passes the checks below.
void read_folder(const std::string& folder, cgroup_limits& limits) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) {
    tighten(limits.cpus, quota / period);
  }
  for (const char* file : {"/memory.max", "/memory.limit_in_bytes"}) {
    if (long long bytes = 0; std::ifstream(folder + file) >> bytes && bytes > 0) {
      tighten(limits.memory_bytes, static_cast<std::size_t>(bytes));
    }
  }
}

}  // namespace

cgroup_limits read_cgroup_limits(const std::string& root) {
  cgroup_limits limits;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "id:controllers:path", with no controllers in version 2.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    std::string mount = root + "/sys/fs/cgroup/";
    mount += controllers;
    // A container sees the host's path but only its own group, at the top of the mount.
    for (; !path.empty(); path.erase(std::min(path.rfind('/'), path.size() - 1))) {
      read_folder(mount + path, limits);
    }
    read_folder(mount, limits);
  }
  return limits;
}

}  // namespace ferry::detail
