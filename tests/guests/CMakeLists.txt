# Programs that know nothing of ferry, for `ferry run` and `ferry trace`, and a driver for them.
add_library(stand_in_driver SHARED stand_in_driver.cpp stand_in_profiler.cpp)
target_include_directories(stand_in_driver SYSTEM PRIVATE ${FERRY_CUPTI_INCLUDE_DIR})
target_include_directories(stand_in_driver PRIVATE ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(stand_in_driver PRIVATE ferry_core CUDA::cudart_static)
target_link_options(stand_in_driver PRIVATE LINKER:-Bsymbolic LINKER:--exclude-libs,ALL)
set(folder ${CMAKE_CURRENT_BINARY_DIR}/stand-in)
set_target_properties(stand_in_driver PROPERTIES
                      OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${folder})
file(MAKE_DIRECTORY ${folder})
file(CREATE_LINK libcuda.so.1 ${folder}/libcupti.so.${CUDAToolkit_VERSION_MAJOR} SYMBOLIC)

add_library(plug_in MODULE plug_in.cpp)
target_link_libraries(plug_in PRIVATE ${CMAKE_DL_LIBS})

add_executable(driver_guest contexts.cpp driver_guest.cpp races.cpp stream_order.cpp waste.cpp
               work_calls.cpp)
add_dependencies(driver_guest plug_in)
target_link_libraries(driver_guest PRIVATE stand_in_driver CUDA::toolkit Threads::Threads ${CMAKE_DL_LIBS})
# The library path then chooses between the stand-in and the real driver.
set_target_properties(driver_guest PROPERTIES SKIP_BUILD_RPATH ON ENABLE_EXPORTS ON)
target_compile_options(driver_guest PRIVATE -g1)

add_executable(runtime_guest runtime_guest.cpp)
target_link_libraries(runtime_guest PRIVATE CUDA::cudart_static)

add_library(other_preload MODULE other_preload.cpp)
target_link_libraries(other_preload PRIVATE CUDA::toolkit ${CMAKE_DL_LIBS})

add_library(slow_preload MODULE slow_preload.cpp)

foreach(target stand_in_driver driver_guest runtime_guest)
  target_include_directories(${target} PRIVATE ..)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
