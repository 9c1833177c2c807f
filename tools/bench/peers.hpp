#pragma once

#include "plan/shape.hpp"

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>
#include <vector>

/// CUDA's own calls, as a program without ferry makes them, each waited for. On the host back end
/// the simulated driver stands in.
namespace ferry::tools::peers {

void wait();

/// `cudaMemcpy`. Only where that may return early is it followed by a wait.
void memcpy(const void* src, void* dst, std::size_t bytes, bool may_return_early = true);

/// `cudaMemcpy2D`, for a piece with one axis.
void memcpy_2d(const detail::piece& rows);

void memset(void* dst, std::byte value, std::size_t bytes);

/// Lets the current GPU reach another's memory while it lives, where the two allow that.
class direct_access {
 public:
  explicit direct_access(int peer);
  direct_access(const direct_access&) = delete;
  direct_access& operator=(const direct_access&) = delete;
  ~direct_access();

  [[nodiscard]] bool granted() const noexcept { return granted_; }

 private:
  int peer_;
  bool granted_;
};

/// The arguments of `cudaMemcpyBatchAsync`.
struct batch {
  /// Why the call is not available, or nothing if it is.
  [[nodiscard]] static std::string skipped();

  void run(cudaStream_t stream);

  std::vector<void*> sources;
  std::vector<void*> destinations;
  std::vector<std::size_t> sizes;
};

}  // namespace ferry::tools::peers
