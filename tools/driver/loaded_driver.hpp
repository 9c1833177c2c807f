#pragma once

#include "backend/cuda/locate.hpp"

#include <dlfcn.h>

#include <atomic>
#include <optional>

namespace ferry::tools {

/// An entry of the driver that the program has loaded. Null if it has not.
inline void* find_in_driver(const char* name) noexcept {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return library == nullptr ? nullptr : dlsym(library, name);
}

/// Nothing if the driver will not say.
inline std::optional<detail::pointer_info> locate_in_driver(const void* address) noexcept {
  static constinit std::atomic<void*> query = nullptr;
  if (query == nullptr) {
    query = find_in_driver("cuPointerGetAttributes");
  }
  detail::pointer_info found;
  const auto ask = reinterpret_cast<detail::pointer_query*>(query.load());
  return ask != nullptr && detail::locate_with(ask, address, found) == CUDA_SUCCESS
             ? std::optional(found)
             : std::nullopt;
}

}  // namespace ferry::tools
