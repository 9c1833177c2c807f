#pragma once

#include <ferry/detail/config.hpp>

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>
#include <system_error>

namespace ferry {

/// The base of every error that ferry throws. `what()` gives the cause.
class FERRY_API error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument or a setting was refused. Nothing was written.
class FERRY_API invalid_argument : public error {
 public:
  using error::error;
};

/// Host, pinned or device memory ran out. ferry still works afterwards.
class FERRY_API out_of_memory : public error {
 public:
  using error::error;
};

/// The machine has no usable GPU or driver.
class FERRY_API no_device : public error {
 public:
  using error::error;
};

/// A file could not be read or written. An earlier file of that name is unchanged.
class FERRY_API file_error : public error {
 public:
  /// An error whose `code()` is `code` and whose `what()` is `message`.
  file_error(std::error_code code, const std::string& message) : error(message), code_(code) {}

  /// What the system reported. Empty if the file's contents are at fault.
  [[nodiscard]] std::error_code code() const noexcept { return code_; }

 private:
  std::error_code code_;
};

/// A CUDA call failed, for a reason other than those of `out_of_memory` and `no_device`. The
/// message says if the error is sticky, which means that the process can no longer use the GPU.
class FERRY_API cuda_error : public error {
 public:
  /// An error whose `code()` is `code` and whose `what()` is `message`.
  cuda_error(cudaError_t code, const std::string& message) : error(message), code_(code) {}

  /// The status that CUDA returned.
  [[nodiscard]] cudaError_t code() const noexcept { return code_; }

 private:
  cudaError_t code_;
};

namespace detail {
[[noreturn]] FERRY_API void throw_status(cudaError_t status, const char* file, int line);
}  // namespace detail

/// Turns the status of your own CUDA call into one of ferry's errors, which names the caller's file
/// and line: `ferry::check(cudaGetLastError())`. It does nothing for `cudaSuccess`.
///
/// @throws out_of_memory if the status says that memory ran out.
/// @throws no_device if it says that there is no usable GPU or driver.
/// @throws cuda_error for any other failure.
// The builtins stand in for std::source_location, which early CUDA 12 compilers reject.
inline void check(cudaError_t status, const char* file = __builtin_FILE(),
                  int line = __builtin_LINE()) {
  if (status != cudaSuccess) {
    detail::throw_status(status, file, line);
  }
}

}  // namespace ferry
