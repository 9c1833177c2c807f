// A program on the static CUDA runtime, which only the real driver can serve.
#include "guests/guest.hpp"

#include <cuda_runtime_api.h>

#include <chrono>
#include <thread>

// NOLINTNEXTLINE(readability-identifier-naming): what --default-stream=per-thread calls
extern "C" cudaError_t cudaMemcpy_ptds(void*, const void*, size_t, cudaMemcpyKind);

namespace guest {
namespace {

constexpr std::size_t pitch = 4096;
constexpr std::size_t height = 1000;
constexpr std::size_t size = pitch * height;

void* allocate() {
  void* gpu = nullptr;
  must(cudaMalloc(&gpu, size));
  return gpu;
}

void copies() {
  void* gpu = allocate();
  unsigned seed = 0;
  const auto round_trip = [&](const auto& copy) {
    const bytes sent = random_bytes(size, ++seed);
    bytes back(size);
    must(copy(gpu, sent.data(), cudaMemcpyHostToDevice));
    must(cudaDeviceSynchronize());
    must(copy(back.data(), gpu, cudaMemcpyDefault));
    must(cudaDeviceSynchronize());
    expect(back == sent, "a round trip");
  };
  round_trip([](auto dst, auto src, auto kind) { return cudaMemcpy(dst, src, size, kind); });
  round_trip([](auto dst, auto src, auto kind) { return cudaMemcpy_ptds(dst, src, size, kind); });
  round_trip([](auto dst, auto src, auto kind) { return cudaMemcpyAsync(dst, src, size, kind); });
  round_trip([](auto dst, auto src, auto kind) {
    return cudaMemcpy2D(dst, pitch, src, pitch, pitch, height, kind);
  });
  round_trip([](auto dst, auto src, auto kind) {
    return cudaMemcpy2DAsync(dst, pitch, src, pitch, pitch, height, kind);
  });
  bytes host(2 * size);
  note("past the allocation",
       cudaMemcpy(gpu, host.data(), 100 * size, cudaMemcpyHostToDevice) != cudaSuccess);
  note("the last error", cudaGetLastError());
  must(cudaMemcpy(gpu, host.data(), size, cudaMemcpyHostToDevice));
  note("the last error", cudaGetLastError());
}

/// The legacy stream waits for blocking streams, and they wait for it.
void legacy() {
  void* gpu = allocate();
  cudaStream_t blocking = nullptr;
  must(cudaStreamCreate(&blocking));
  unsigned char value = 0;
  for (const auto& [writer, reader] :
       {std::pair(blocking, cudaStreamLegacy), std::pair(cudaStreamLegacy, blocking)}) {
    must(cudaLaunchHostFunc(
        writer, [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(200)); },
        nullptr));
    must(cudaMemsetAsync(gpu, ++value, size, writer));
    bytes back(size);
    must(cudaMemcpyAsync(back.data(), gpu, size, cudaMemcpyDeviceToHost, reader));
    must(cudaStreamSynchronize(reader));
    expect(back == bytes(size, value), "the legacy stream's order");
  }
}

}  // namespace
}  // namespace guest

int main(int count, char** words) {
  using namespace guest;
  return run_named(
      {{"copies", copies}, {"legacy", legacy}, {"reset", [] { must(cudaDeviceReset()); }}}, count,
      words);
}
