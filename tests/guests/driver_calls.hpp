#pragma once

#include "guests/guest.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace guest {

inline CUdeviceptr allocate(std::size_t count) {
  CUdeviceptr data = 0;
  must(cuMemAlloc(&data, count));
  return data;
}

inline CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
  CUstream stream = nullptr;
  must(cuStreamCreate(&stream, flags));
  return stream;
}

inline constexpr std::size_t size = 3 * mib + 5;

inline CUcontext start() {
  static const CUresult started = cuInit(0);
  must(started);
  CUcontext context = nullptr;
  must(cuDevicePrimaryCtxRetain(&context, 0));
  must(cuCtxSetCurrent(context));
  return context;
}

/// Reads device memory in pieces too small for ferry to take over, so that it does not check
/// itself.
inline bytes contents_of(CUdeviceptr data, std::size_t count) {
  must(cuCtxSynchronize());
  bytes read(count);
  for (std::size_t at = 0; at < count; at += mib / 2) {
    must(cuMemcpyDtoH(&read[at], data + at, std::min(mib / 2, count - at)));
  }
  return read;
}

inline void round_trip(unsigned seed = 1) {
  const bytes sent = random_bytes(size, seed);
  bytes back(size);
  const CUdeviceptr gpu = allocate(size);
  must(cuMemcpyHtoD(gpu, sent.data(), size));
  must(cuMemcpyDtoH(back.data(), gpu, size));
  must(cuMemFree(gpu));
  expect(back == sent, "a round trip");
}

inline std::function<void()> with_this_context(const std::function<void()>& work) {
  CUcontext context = nullptr;
  must(cuCtxGetCurrent(&context));
  return [=] {
    must(cuCtxSetCurrent(context));
    work();
  };
}

inline std::jthread in_this_context(const std::function<void()>& work) {
  return std::jthread(with_this_context(work));
}

template <class Function>
Function* from_library(const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol));
}

/// Finds an entry point as the CUDA runtime does: it looks up `cuGetProcAddress` through itself,
/// and then asks for `name` at the CUDA version that introduced it.
template <class Function>
Function* from_look_up(const char* name, cuuint64_t flags, int since = 3020) {
  void* found = nullptr;
  must(from_library<decltype(cuGetProcAddress)>("cuGetProcAddress_v2")("cuGetProcAddress", &found,
                                                                       12000, 0, nullptr));
  must(reinterpret_cast<decltype(&cuGetProcAddress)>(found)(
      name, &found, flags == 2 ? std::max(since, 7000) : since, flags, nullptr));
  return reinterpret_cast<Function*>(found);
}

/// Blocks `gated` with a host function, and returns whether `work` finishes while it is blocked.
/// The host function gives up after about a second, so `work` that waits for the stream ends too.
inline bool returns_before(CUstream gated, const std::function<void()>& work) {
  enum state : unsigned char { closed, opened, timed_out };
  std::atomic<state> gate = closed;
  must(cuLaunchHostFunc(
      gated,
      [](void* data) {
        auto& held = *static_cast<std::atomic<state>*>(data);
        for (int waited = 0; waited < 1000 && held == closed; ++waited) {
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        held = timed_out;
      },
      &gate));
  work();
  const bool in_time = gate.exchange(opened) == closed;
  must(cuStreamSynchronize(gated));
  return in_time;
}

/// Describes a 2D copy of all but the last of the rows that fit in `host`. `Request` may also be
/// `CUDA_MEMCPY3D`.
template <class Request = CUDA_MEMCPY2D>
Request rows_between(bytes& host, CUdeviceptr gpu, bool up, std::size_t width,
                     std::size_t host_pitch, std::size_t gpu_pitch) {
  Request rows{};
  rows.WidthInBytes = width;
  rows.Height = host.size() / host_pitch - 1;
  rows.srcHost = rows.dstHost = host.data();
  rows.srcDevice = rows.dstDevice = gpu;
  (up ? rows.srcMemoryType : rows.dstMemoryType) = CU_MEMORYTYPE_HOST;
  (up ? rows.dstMemoryType : rows.srcMemoryType) = CU_MEMORYTYPE_DEVICE;
  (up ? rows.srcPitch : rows.dstPitch) = host_pitch;
  (up ? rows.dstPitch : rows.srcPitch) = gpu_pitch;
  return rows;
}

// What `ferry trace` should find fault with.
void wasteful_calls();
void wasteful_allocations();

void copy_in_a_constructor();
void copy_while_cancelled();
void hand_over_a_pinned_block();

void write_during_downloads();
void work_beside_a_waiting_copy();
void write_value_behind_a_waiting_copy();
void capture_beside_copies();
void capture_between_waiting_copies();
void copy_beside_waiting_calls();
void race_every_work_call();

void copy_in_short_lived_contexts();
void copy_in_a_green_context();
void copy_across_contexts();
void copy_in_many_contexts();

}  // namespace guest
