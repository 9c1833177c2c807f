file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS backend/cuda/hopper/*.cu)
list(REMOVE_ITEM sources ${hopper_sources})
if(FERRY_SANITIZE)
  list(FILTER sources EXCLUDE REGEX /src/backend/cuda/)
else()
  list(FILTER sources EXCLUDE REGEX /no_cuda_backend.cpp$)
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

# The whole library with its internals in reach, for the tools and the tests.
add_library(ferry_internal STATIC ${sources} ${hopper_objects})
unite_by_folder(ferry_internal ${sources})
if(FERRY_BUILD_TOOLS)
  # `ferry run` must link only the objects that it needs, which keeps the CUDA runtime out.
  set_target_properties(ferry_internal PROPERTIES UNITY_BUILD OFF)
endif()
target_include_directories(ferry_internal PUBLIC ${PROJECT_SOURCE_DIR}/include .)
target_link_libraries(ferry_internal
                      PUBLIC CUDA::cudart_static ferry::cccl ferry_fmt Threads::Threads
                      PRIVATE ferry_hwloc ferry_json ${CMAKE_DL_LIBS})
set_target_properties(ferry_internal PROPERTIES
                      POSITION_INDEPENDENT_CODE ON
                      CXX_VISIBILITY_PRESET hidden
                      CUDA_VISIBILITY_PRESET hidden
                      VISIBILITY_INLINES_HIDDEN ON)

# What programs link. It keeps its own CUDA runtime to itself.
add_library(ferry SHARED $<TARGET_OBJECTS:ferry_internal> ${hopper_objects})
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
