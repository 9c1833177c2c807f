#pragma once

#define FERRY_API __attribute__((visibility("default")))

#ifdef __CUDACC__
#define FERRY_HOST_DEVICE __host__ __device__
#else
#define FERRY_HOST_DEVICE
#endif

namespace ferry::detail {

// What stream 0 means depends on how the caller's file is compiled. This constant has internal
// linkage and appears only in default arguments, so each file gets its own answer.
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
constexpr bool per_thread_default = true;
#else
constexpr bool per_thread_default = false;
#endif

}  // namespace ferry::detail
