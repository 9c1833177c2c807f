#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <string>

namespace ferry::tools {

/// CUPTI's records differ between major versions, so only the one that ferry was built with will
/// do.
inline std::string cupti_name() { return "libcupti.so." + std::to_string(CUDA_VERSION / 1000); }

/// The one that the process has, or one on the library path, or else `fallback`. Null if none
/// loads.
inline void* open_cupti(const char* fallback) {
  void* library = dlopen(cupti_name().c_str(), RTLD_LAZY);
  return library != nullptr || fallback == nullptr ? library : dlopen(fallback, RTLD_LAZY);
}

}  // namespace ferry::tools
