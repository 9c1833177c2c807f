// A program on the static CUDA runtime, which only the real driver can serve.
#include "guests/guest.hpp"
#include "guests/raced_download.hpp"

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

void* allocate(std::size_t count = size) {
  void* gpu = nullptr;
  must(cudaMalloc(&gpu, count));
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
    // The delay stands for slow work, and the test passes whatever its length.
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

/// Each way in which the runtime queues a write without a kernel of the program's.
void writes() {
  void* gpu = allocate(raced_bytes);
  void* last = static_cast<char*>(gpu) + raced_bytes - 1;
  void* twos = allocate();
  must(cudaMemset(twos, 2, size));
  cudaStream_t other = nullptr;
  cudaGraph_t captured = nullptr;
  cudaGraphExec_t graph = nullptr;
  must(cudaStreamCreate(&other));
  must(cudaStreamBeginCapture(other, cudaStreamCaptureModeGlobal));
  must(cudaMemsetAsync(last, 2, 1, other));
  must(cudaStreamEndCapture(other, &captured));
  must(cudaGraphInstantiate(&graph, captured, 0));
  const auto race = [&](const std::function<cudaError_t()>& write, int line = __builtin_LINE()) {
    must(cudaMemset(gpu, 1, raced_bytes));
    expect_to_come_after(
        [&](void* back) { must(cudaMemcpy(back, gpu, raced_bytes, cudaMemcpyDeviceToHost)); },
        [&] { must(write(), line); }, line);
  };
  constexpr cudaMemcpyKind within = cudaMemcpyDeviceToDevice;
  race([&] { return cudaMemset(last, 2, 1); });
  race([&] { return cudaMemsetAsync(last, 2, 1, cudaStreamPerThread); });
  race([&] { return cudaMemset2DAsync(last, 1, 2, 1, 1, other); });
  race([&] { return cudaMemcpy(last, twos, 1, within); });
  race([&] { return cudaMemcpy_ptds(last, twos, 1, within); });
  race([&] { return cudaMemcpyAsync(last, twos, 1, within, other); });
  race([&] { return cudaMemcpyPeerAsync(last, 0, twos, 0, 1, other); });
  race([&] { return cudaGraphLaunch(graph, other); });
#if CUDART_VERSION >= 13000
  race([&] {
    const std::size_t count = 1;
    std::size_t first = 0;
    cudaMemcpyAttributes in_order{};
    in_order.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    return cudaMemcpyBatchAsync(&last, &twos, &count, 1, &in_order, &first, 1, other);
  });
#endif
}

}  // namespace
}  // namespace guest

int main(int count, char** words) {
  using namespace guest;
  return run_named({{"copies", copies},
                    {"legacy", legacy},
                    {"writes", writes},
                    {"reset", [] { must(cudaDeviceReset()); }}},
                   count, words);
}
