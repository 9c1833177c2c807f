#include "system/openmp.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

namespace ferry::detail {
namespace {

bool binding_is_requested() {
  constexpr std::array names{"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  return std::ranges::any_of(names, [](const char* name) { return std::getenv(name) != nullptr; });
}

void add_places_of(void* runtime, std::vector<cpu_list>& places) {
  const auto count = reinterpret_cast<int (*)()>(dlsym(runtime, "omp_get_num_places"));
  const auto size_of = reinterpret_cast<int (*)(int)>(dlsym(runtime, "omp_get_place_num_procs"));
  const auto cpus_of =
      reinterpret_cast<void (*)(int, int*)>(dlsym(runtime, "omp_get_place_proc_ids"));
  if (count == nullptr || size_of == nullptr || cpus_of == nullptr) {
    return;
  }
  for (int place = 0; place < count(); ++place) {
    std::vector<int> cpus(static_cast<std::size_t>(size_of(place)));
    cpus_of(place, cpus.data());
    std::ranges::sort(cpus);
    places.emplace_back(cpus.begin(), cpus.end());
  }
}

/// Python packages bring private copies of GNU's runtime, with names like libgomp-a34b3233.so.1.
std::vector<std::string> loaded_copies_of_libgomp() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
        if (std::string_view(library->dlpi_name).find("/libgomp") != std::string_view::npos) {
          static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        }
        return 0;
      },
      &paths);
  return paths;
}

}  // namespace

std::vector<cpu_list> openmp_places() {
  std::vector<cpu_list> places;
  // A question starts LLVM's or Intel's runtime, so none is asked without need.
  if (!binding_is_requested()) {
    return places;
  }
  add_places_of(RTLD_DEFAULT, places);
  // Private copies of those two are left alone: starting a second one aborts the program.
  for (const std::string& path : loaded_copies_of_libgomp()) {
    if (void* runtime = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
      add_places_of(runtime, places);
      dlclose(runtime);
    }
  }
  return places;
}

}  // namespace ferry::detail
