# Options for ferry's own targets. None of them reaches a program that links ferry.

set(host_options -Wall -Wextra)
set(cxx_options -Wpedantic -Wshadow=local -Wconversion -Wnon-virtual-dtor)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(REMOVE_ITEM cxx_options -Wshadow=local)
endif()
set(cuda_options -Wno-deprecated-gpu-targets)

if(FERRY_WERROR)
  list(APPEND host_options -Werror)
  list(APPEND cuda_options --Werror=all-warnings)
endif()

if(FERRY_SANITIZE)
  list(APPEND host_options -fsanitize=${FERRY_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${FERRY_SANITIZE})
endif()

list(APPEND cxx_options ${host_options})
list(TRANSFORM host_options PREPEND -Xcompiler=)
list(APPEND cuda_options ${host_options})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

# Under CMAKE_UNITY_BUILD, which halves the time to compile, the C++ of each folder is one unit.
function(unite_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  list(FILTER ARGN INCLUDE REGEX [[\.cpp$]])
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
  endif()
endfunction()
