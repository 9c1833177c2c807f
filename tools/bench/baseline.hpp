#pragma once

#include "plan/loop_nest.hpp"

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>
#include <vector>

/// The baselines that ferry is compared with: CUDA's own calls, as a program without ferry makes
/// them. Each waits for its work. On the host back end they use the simulated device.
namespace ferry::tools::baseline {

void wait();

/// Calls `cudaMemcpy`, and then synchronises if `may_return_early` says that the copy might still
/// be in flight.
void memcpy(const void* src, void* dst, std::size_t bytes, bool may_return_early = true);

/// `cudaMemcpy2D`, for a piece with one axis.
void memcpy_2d(const detail::piece& rows);

void memset(void* dst, std::byte value, std::size_t bytes);

/// Lets the current GPU reach another's memory while it lives, where the two allow that.
class peer_access {
 public:
  explicit peer_access(int peer);
  peer_access(const peer_access&) = delete;
  peer_access& operator=(const peer_access&) = delete;
  ~peer_access();

  [[nodiscard]] bool granted() const noexcept { return granted_; }

 private:
  int peer_;
  bool granted_;
};

/// The arguments of `cudaMemcpyBatchAsync`.
struct batch {
  /// The reason why the call is not available. Empty if it is.
  [[nodiscard]] static std::string skipped();

  void run(cudaStream_t stream);

  std::vector<void*> sources;
  std::vector<void*> destinations;
  std::vector<std::size_t> sizes;
};

}  // namespace ferry::tools::baseline
