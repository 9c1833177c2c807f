# Options for ferry's own targets. None of them reaches a program that links ferry.

set(host_options -Wall -Wextra)
set(cxx_options -Wpedantic -Wshadow=local -Wconversion -Wnon-virtual-dtor)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(REMOVE_ITEM cxx_options -Wshadow=local)
endif()
set(cuda_options "")

if(FERRY_WERROR)
  list(APPEND host_options -Werror)
  list(APPEND cuda_options --Werror=all-warnings)
endif()

if(FERRY_SANITIZE)
  # One flag each, because nvcc splits what it passes on at commas.
  string(REPLACE "," ";" sanitizers "${FERRY_SANITIZE}")
  list(TRANSFORM sanitizers PREPEND -fsanitize=)
  list(APPEND host_options ${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()

list(APPEND cxx_options ${host_options})
list(TRANSFORM host_options PREPEND -Xcompiler=)
list(APPEND cuda_options ${host_options})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
