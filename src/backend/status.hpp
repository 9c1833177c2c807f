#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace ferry::detail {

/// Throws the ferry error that fits `status`, which `where` returned.
[[noreturn]] void throw_status(cudaError_t status, std::string_view where);

}  // namespace ferry::detail
