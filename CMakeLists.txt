cmake_minimum_required(VERSION 3.25)

file(STRINGS include/ferry/version.hpp version_lines REGEX "^#define FERRY_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." version)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # The PTX of the oldest serves every later GPU that has no machine code here.
  set(CMAKE_CUDA_ARCHITECTURES 75 80-real 90)
endif()

project(ferry VERSION ${version} LANGUAGES CXX CUDA)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

option(FERRY_BUILD_TOOLS "Build the ferry command" ON)
option(FERRY_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FERRY_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(FERRY_WERROR "Treat compiler warnings as errors" OFF)
set(FERRY_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/compile_options.cmake)
include(cmake/dependencies.cmake)

add_subdirectory(src)
if(FERRY_BUILD_TOOLS)
  add_subdirectory(tools)
endif()
if(FERRY_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(FERRY_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
include(cmake/install.cmake)
