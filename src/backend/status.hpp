#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace ferry::detail {

/// Whether the error has ended all work in its context, and fails every later call there.
[[nodiscard]] constexpr bool is_sticky(cudaError_t status) noexcept {
  switch (status) {
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidPc:
    case cudaErrorHardwareStackError:
    case cudaErrorAssert:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorECCUncorrectable: return true;
    default: return false;
  }
}

/// Throws the ferry error that fits `status`, which `where` returned.
[[noreturn]] void throw_status(cudaError_t status, std::string_view where);

}  // namespace ferry::detail
