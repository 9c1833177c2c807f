// What clang's own CUDA headers lack, declared for clang-tidy alone.
#pragma once

#define __CUDA_ARCH_LIST__ 900

template <class T>
__device__ T __ldca(const T* address);
