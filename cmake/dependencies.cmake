find_package(CUDAToolkit 12.0 REQUIRED)
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
find_package(CLI11 REQUIRED)
if(FERRY_BUILD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
# Debian keeps this one header in a folder for each architecture.
find_path(HWLOC_CONFIG_INCLUDE_DIR hwloc/autogen/config.h REQUIRED)
add_library(ferry_hwloc INTERFACE IMPORTED)
target_include_directories(ferry_hwloc INTERFACE ${HWLOC_INCLUDE_DIR} ${HWLOC_CONFIG_INCLUDE_DIR})
target_link_libraries(ferry_hwloc INTERFACE ${HWLOC_LIBRARY})

include(${CMAKE_CURRENT_LIST_DIR}/ferry-toolkit.cmake)
