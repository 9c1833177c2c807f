#include "support/support.hpp"
#include "system/topology.hpp"

#include <dlfcn.h>
#include <sched.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>

namespace ferry::test {
namespace {

detail::cpu_list cpus_of_this_thread() {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  detail::cpu_list cpus;
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) {
      cpus.push_back(cpu);
    }
  }
  return cpus;
}

/// Binds every thread, as `taskset` does. The driver has started some of its own by now.
void run_only_on(unsigned cpu) {
  cpu_set_t mask{};
  CPU_SET(cpu, &mask);
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    sched_setaffinity(std::stoi(thread.path().filename()), sizeof mask, &mask);
  }
}

/// GNU's runtime comes with g++, and binds the thread that loads it.
void load_openmp(int visibility) {
  setenv("OMP_PROC_BIND", "true", 1);
  setenv("OMP_PLACES", "threads", 1);
  if (dlopen("libgomp.so.1", RTLD_NOW | visibility) == nullptr ||
      cpus_of_this_thread().size() != 1) {
    std::cerr << "libgomp did not load, or did not bind the thread";
    std::_Exit(2);
  }
}

[[noreturn]] void exit_with_0_if_ferry_uses(const detail::cpu_list& expected) {
  const detail::cpu_list used = detail::cpus_near("", 1);
  std::cerr << testing::PrintToString(used);
  std::_Exit(used == expected ? 0 : 1);
}

/// ferry reads the CPUs once, so each case is a death test, which runs in a new process.
class OpenMp : public testing::Test {
 protected:
  void SetUp() override {
    if (at_start.size() < 2) {
      GTEST_SKIP() << "needs two CPUs";
    }
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }

  detail::cpu_list at_start = cpus_of_this_thread();
};

TEST_F(OpenMp, BindingTheMainThreadLeavesFerryAllTheCpus) {
  for (const int visibility : {RTLD_GLOBAL, RTLD_LOCAL}) {
    EXPECT_EXIT((load_openmp(visibility), exit_with_0_if_ferry_uses(at_start)),
                testing::ExitedWithCode(0), "");
  }
}

TEST_F(OpenMp, TasksetIsStillObeyed) {
  const unsigned last = at_start.back();
  EXPECT_EXIT((run_only_on(last), load_openmp(RTLD_GLOBAL), exit_with_0_if_ferry_uses({last})),
              testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace ferry::test
