// Takes the place of backend/cuda in a build with sanitizers, which cannot see into the driver.
#include "backend/cuda/cuda_backend.hpp"
#include "backend/status.hpp"

namespace ferry::detail {

std::unique_ptr<backend> make_cuda_backend() {
  throw_status(cudaErrorNoDevice, "ferry was built with sanitizers, and so without CUDA");
}

}  // namespace ferry::detail
