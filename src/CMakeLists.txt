file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS backend/cuda/*.cpp backend/cuda/*.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS backend/cuda/hopper/*.cu)
set(no_cuda_source ${CMAKE_CURRENT_SOURCE_DIR}/backend/no_cuda_backend.cpp)
list(REMOVE_ITEM core_sources ${cuda_sources} ${no_cuda_source})
if(FERRY_SANITIZE)
  set(cuda_sources ${no_cuda_source})
else()
  # wgmma needs the target sm_90a, and no other GPU runs these kernels. So they are built for that
  # alone, whatever CMAKE_CUDA_ARCHITECTURES says, and CMake sets architectures only by target.
  add_library(ferry_hopper OBJECT ${hopper_sources})
  target_compile_options(ferry_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_include_directories(ferry_hopper PRIVATE ${PROJECT_SOURCE_DIR}/include .)
  target_link_libraries(ferry_hopper PRIVATE CUDA::cudart_static ferry::cccl ferry_fmt)
  set_target_properties(ferry_hopper PROPERTIES
                        CUDA_ARCHITECTURES OFF
                        UNITY_BUILD OFF
                        POSITION_INDEPENDENT_CODE ON
                        CUDA_VISIBILITY_PRESET hidden)
  set(hopper_objects $<TARGET_OBJECTS:ferry_hopper>)
endif()

# The library without its cuda back end, for code that must not bring a CUDA runtime into another
# program. The linker drops the functions that such code does not call, and refuses any that would
# reach that back end.
add_library(ferry_core STATIC ${core_sources})
unite_by_folder(ferry_core ${core_sources})
# `ferry trace` needs only these. With the rest of their folder, it would load hwloc into programs.
set_source_files_properties(system/pages.cpp system/byte_size.cpp PROPERTIES UNITY_GROUP pages)
target_compile_options(ferry_core PRIVATE -ffunction-sections -fdata-sections)
# Within one unit, g++ would guess the targets of virtual calls, and so keep unused ones alive.
target_compile_options(ferry_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-devirtualize-speculatively>)
target_link_options(ferry_core INTERFACE LINKER:--gc-sections)

# The whole library with its internals in reach, for the tools and the tests.
add_library(ferry_internal STATIC ${cuda_sources} $<TARGET_OBJECTS:ferry_core> ${hopper_objects})
unite_by_folder(ferry_internal ${cuda_sources})
target_link_libraries(ferry_internal PUBLIC CUDA::cudart_static)

foreach(target ferry_core ferry_internal)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/include .)
  target_include_directories(${target} SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(${target}
                        PUBLIC ferry::cccl ferry_fmt Threads::Threads
                        PRIVATE ferry_hwloc ferry_json ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES
                        POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden
                        CUDA_VISIBILITY_PRESET hidden
                        VISIBILITY_INLINES_HIDDEN ON)
endforeach()

# What programs link. It keeps its own CUDA runtime to itself.
add_library(ferry SHARED $<TARGET_OBJECTS:ferry_core> $<TARGET_OBJECTS:ferry_internal>
                         ${hopper_objects})
add_library(ferry::ferry ALIAS ferry)
target_include_directories(ferry INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# A parent project need not have CUDA as a language.
target_compile_features(ferry INTERFACE cxx_std_20 $<$<NOT:$<CUDA_COMPILER_ID:>>:cuda_std_20>)
target_link_libraries(ferry
                      PUBLIC CUDA::cudart_static ferry::cccl
                      PRIVATE ferry_fmt Threads::Threads ferry_hwloc ${CMAKE_DL_LIBS})
# Workers outlive dlclose, so their code must too.
target_link_options(ferry PRIVATE LINKER:-z,nodelete
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(ferry PROPERTIES
                      VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
