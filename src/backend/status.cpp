#include "backend/status.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

namespace ferry::detail {

void throw_status(cudaError_t status, std::string_view where) {
  const std::string message =
      fmt::format("{}: {} ({})", where, cudaGetErrorName(status), cudaGetErrorString(status));
  switch (status) {
    case cudaErrorMemoryAllocation: throw out_of_memory(message);
    case cudaErrorNoDevice:
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorSystemDriverMismatch:
      throw no_device(message +
                      "; there is no usable GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set "
                      "FERRY_BACKEND=host to run ferry on the CPU");
    default: break;
  }
  throw cuda_error(status, !is_sticky(status)
                               ? message
                               : message +
                                     "; this error is sticky: earlier work on the GPU faulted, and "
                                     "every CUDA call fails until you restart the process");
}

void throw_status(cudaError_t status, const char* file, int line) {
  throw_status(status, fmt::format("{}:{}", file, line));
}

}  // namespace ferry::detail
