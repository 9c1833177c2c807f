#pragma once

#include <ferry/error.hpp>

#include <dlfcn.h>
#include <fmt/format.h>

#include <string>

namespace ferry::tools {

/// A peer's library, if it is on the library path. It stays loaded until the process ends.
class loaded_library {
 public:
  explicit loaded_library(const std::string& file)
      : handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {}

  [[nodiscard]] bool found() const noexcept { return handle_ != nullptr; }

  /// Calls a function that returns 0 on success. The prototype comes from the arguments, so that
  /// the build does not need the library's headers.
  template <class... Args>
  void call(const char* name, Args... args) const {
    auto* function = reinterpret_cast<int (*)(Args...)>(dlsym(handle_, name));
    if (const int status = function == nullptr ? -1 : function(args...); status != 0) {
      throw error(fmt::format("ferry bench: {} failed with status {}", name, status));
    }
  }

 private:
  void* handle_;
};

}  // namespace ferry::tools
