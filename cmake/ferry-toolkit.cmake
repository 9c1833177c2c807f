# CUDA 13 keeps CCCL in a folder that only nvcc searches. This target lets g++ find it too.
if(NOT TARGET ferry::cccl)
  add_library(ferry::cccl INTERFACE IMPORTED GLOBAL)
  foreach(ferry_cuda_include IN LISTS CUDAToolkit_INCLUDE_DIRS)
    if(EXISTS "${ferry_cuda_include}/cccl")
      target_include_directories(ferry::cccl INTERFACE "${ferry_cuda_include}/cccl")
    endif()
  endforeach()
endif()

# Debian 12 has CMake 3.25.1, one release too early to know that nvcc takes C++20.
if(CMAKE_VERSION VERSION_LESS 3.25.2 AND CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA")
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_COMPILE_FEATURES cuda_std_20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
endif()
