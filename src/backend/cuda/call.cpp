#include "backend/cuda/call.hpp"

#include "backend/status.hpp"

#include <string>

namespace ferry::detail {

void require(cudaError_t status, const char* call) {
  if (status != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    throw_status(status, std::string("ferry: ") + call);
  }
}

}  // namespace ferry::detail
