# The default CMAKE_CUDA_ARCHITECTURES: machine code for every family of GPUs that the toolkit knows.
# PTX alone is not enough, since a driver that is older than the toolkit refuses to compile it.
# Code for X.0 also runs on X.1 and later, so one entry serves a family. PTX is for GPUs to come.
set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  list(PREPEND CMAKE_CUDA_ARCHITECTURES 50-real 60-real 70-real)
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
endif()

# Jetson's GPUs, Orin and Thor, need code of their own.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  list(APPEND CMAKE_CUDA_ARCHITECTURES 87-real)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 110-real)
  endif()
endif()

# Keeps the entries that serve this machine's GPUs, so that they run the same code as in a full build.
# CMake's own `native` is an error without a GPU, and for a GPU that is newer than the toolkit.
if(FERRY_LOCAL_GPUS)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" gpus "${listing}")
  list(TRANSFORM gpus REPLACE "[.\n]" "")
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE -real "" OUTPUT_VARIABLE known)
  # The oldest PTX is the quickest to build, and runs on any GPU that turns up later.
  list(GET known 0 oldest)
  set(CMAKE_CUDA_ARCHITECTURES ${oldest}-virtual)
  if(gpus)
    set(CMAKE_CUDA_ARCHITECTURES "")
  endif()
  foreach(gpu IN LISTS gpus)
    string(REGEX REPLACE ".$" 0 family ${gpu})
    if(gpu IN_LIST known)
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${gpu}-real)
    elseif(family IN_LIST known)
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${family}-real)
    else()
      list(APPEND CMAKE_CUDA_ARCHITECTURES 90-virtual)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
endif()

# The largest kernel file would otherwise hold up a parallel build, one architecture after another.
add_compile_options($<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:--threads=2>)
