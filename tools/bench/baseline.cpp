#include "bench/baseline.hpp"

#include "backend/backend.hpp"
#include "machine/machine.hpp"

#include <ferry/error.hpp>

namespace ferry::tools::baseline {

using detail::active_backend;

void wait() { active_backend().synchronize(cudaStreamLegacy); }

void memcpy(const void* src, void* dst, std::size_t bytes, bool may_return_early) {
  if (on_host_backend()) {
    active_backend().copy(src, dst, bytes, cudaStreamLegacy);
    wait();
    return;
  }
  check(cudaMemcpy(dst, src, bytes, cudaMemcpyDefault));
  if (may_return_early) {
    check(cudaStreamSynchronize(cudaStreamLegacy));
  }
}

void memcpy_2d(const detail::piece& rows) {
  active_backend().copy_rows(rows, cudaStreamLegacy);
  wait();
}

void memset(void* dst, std::byte value, std::size_t bytes) {
  if (on_host_backend()) {
    active_backend().fill(static_cast<std::byte*>(dst), {.run = static_cast<std::ptrdiff_t>(bytes)},
                          {&value, 1}, cudaStreamLegacy);
  } else {
    check(cudaMemset(dst, static_cast<int>(value), bytes));
  }
  wait();
}

peer_access::peer_access(int peer)
    : peer_(peer),
      granted_(!on_host_backend() && cudaDeviceEnablePeerAccess(peer, 0) == cudaSuccess) {}

peer_access::~peer_access() {
  if (granted_) {
    static_cast<void>(cudaDeviceDisablePeerAccess(peer_));
  }
}

std::string batch::skipped() {
  constexpr int first_version = 12080;
  const bool available =
      on_host_backend() || (CUDART_VERSION >= first_version &&
                            active_backend().properties(0).driver_cuda_version >= first_version);
  return available ? "" : "needs CUDA 12.8";
}

void batch::run(cudaStream_t stream) {
  if (on_host_backend()) {
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      active_backend().copy(sources[index], destinations[index], sizes[index], stream);
    }
  } else {
#if CUDART_VERSION >= 12080
    // The loosest order leaves the driver the most freedom.
    cudaMemcpyAttributes attributes{};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderAny;
    std::size_t first = 0;
#endif
#if CUDART_VERSION >= 13000
    check(cudaMemcpyBatchAsync(destinations.data(), sources.data(), sizes.data(), sizes.size(),
                               &attributes, &first, 1, stream));
#elif CUDART_VERSION >= 12080
    std::size_t failed = 0;
    check(cudaMemcpyBatchAsync(destinations.data(), sources.data(), sizes.data(), sizes.size(),
                               &attributes, &first, 1, &failed, stream));
#endif
  }
  active_backend().synchronize(stream);
}

}  // namespace ferry::tools::baseline
