#pragma once

#include "backend/cuda/locate.hpp"

#include <dlfcn.h>

#include <atomic>
#include <optional>

namespace ferry::tools {

/// The CUDA driver library, or null if the program has not loaded it.
inline void* loaded_driver() noexcept { return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD); }

/// A function of the driver, or null if the program has not loaded the driver.
inline void* find_in_driver(const char* name) noexcept {
  void* library = loaded_driver();
  return library == nullptr ? nullptr : dlsym(library, name);
}

/// Caches the result of `look_up` in `symbol`. It takes no lock, since the caller may hold the
/// dynamic loader's. A failed look-up is never stored: it could overwrite what another thread has
/// just found.
void* cached_symbol(std::atomic<void*>& symbol, const auto& look_up) noexcept {
  void* found = symbol;
  if (found == nullptr) {
    found = look_up();
    if (found != nullptr) {
      symbol = found;
    }
  }
  return found;
}

/// Asks the driver what kind of memory `address` is in. Empty if the query fails.
inline std::optional<detail::pointer_info> locate_in_driver(const void* address) noexcept {
  static constinit std::atomic<void*> query = nullptr;
  detail::pointer_info found;
  const auto ask = reinterpret_cast<detail::pointer_query*>(
      cached_symbol(query, [] { return find_in_driver("cuPointerGetAttributes"); }));
  return ask != nullptr && detail::locate_with(ask, address, found) == CUDA_SUCCESS
             ? std::optional(found)
             : std::nullopt;
}

}  // namespace ferry::tools
