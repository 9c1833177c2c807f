#pragma once

#define FERRY_API __attribute__((visibility("default")))

#ifdef __CUDACC__
#define FERRY_HOST_DEVICE __host__ __device__
#else
#define FERRY_HOST_DEVICE
#endif

namespace ferry::detail {

enum class stream_zero : unsigned char { legacy, per_thread };

// What stream 0 means depends on how the caller's file is compiled. This constant has internal
// linkage and appears only in default arguments, so each file gets its own answer.
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
constexpr stream_zero callers_stream_zero = stream_zero::per_thread;
#else
constexpr stream_zero callers_stream_zero = stream_zero::legacy;
#endif

}  // namespace ferry::detail
