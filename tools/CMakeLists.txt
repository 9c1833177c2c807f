file(RELATIVE_PATH ferry_private_from_command
     ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/ferry)
set(ferry_private_from_command ${ferry_private_from_command} PARENT_SCOPE)

# What needs no GPU: result files, reports, and the rules of the doctor and of the trace.
file(GLOB sources CONFIGURE_DEPENDS results/*.cpp report/*.cpp)
add_library(ferry_analysis STATIC ${sources} doctor/rules.cpp trace/findings.cpp)
set_target_properties(ferry_analysis PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
# Nothing here is timed, so more optimisation would just slow the build.
target_compile_options(ferry_analysis PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(ferry_analysis PUBLIC .)
target_link_libraries(ferry_analysis PUBLIC ferry_internal PRIVATE ferry_json)

file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.cpp bench/*.cu)
file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp machine/*.cpp)
list(APPEND sources doctor/survey.cpp trace/calibration.cpp trace/collect.cpp trace/symbols.cpp)
add_executable(ferry_command ${bench_sources} ${sources})
unite_by_folder(ferry_command ${bench_sources})
# These folders are so small that their headers would take most of the time.
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP commands)
target_link_libraries(ferry_command PRIVATE ferry_analysis ferry_cli11)
target_compile_definitions(ferry_command PRIVATE
                           FERRY_BUILD_TYPE="$<CONFIG>" FERRY_SANITIZERS="${FERRY_SANITIZE}"
                           FERRY_PRIVATE_LIBRARIES="${ferry_private_from_command}"
                           FERRY_TOOLKIT="${CUDAToolkit_BIN_DIR}/..")
set_target_properties(ferry_command PROPERTIES
                      OUTPUT_NAME ferry
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Optimising these takes most of a minute, and gains nothing that a user could notice.
set_source_files_properties(cli/main.cpp results/json_writer.cpp PROPERTIES COMPILE_OPTIONS -O0)

# A library that enters other programs. It brings its own C++ runtime, since theirs may be older,
# and exports only what `exports` matches.
function(add_guest_library name exports)
  add_library(${name} MODULE ${ARGN})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE ferry_core)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${exports}; local: *; };\n")
  target_link_options(${name} PRIVATE -static-libstdc++ LINKER:--as-needed LINKER:-z,defs
                      LINKER:-z,nodelete LINKER:--version-script=${script})
  set_target_properties(${name} PROPERTIES
                        CXX_VISIBILITY_PRESET hidden
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/ferry)
  add_dependencies(ferry_command ${name})
endfunction()

add_guest_library(ferry-preload "cu*; dlsym" run/hooks.cpp run/dispatch.cpp run/stream_lock.cpp)
target_compile_options(ferry-preload PRIVATE -fno-exceptions)
add_guest_library(ferry-run ferry_run_engine run/engine.cpp run/driver_backend.cpp)

find_path(FERRY_CUPTI_INCLUDE_DIR cupti.h
          HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_BIN_DIR}/../extras/CUPTI/include)
if(FERRY_CUPTI_INCLUDE_DIR)
  add_guest_library(ferry-trace InitializeInjection
                    trace/injection.cpp trace/python_line.cpp trace/recorder.cpp trace/site_finder.cpp)
  target_include_directories(ferry-trace SYSTEM PRIVATE ${FERRY_CUPTI_INCLUDE_DIR})
else()
  message(WARNING "CUPTI's headers were not found, so `ferry trace` will record nothing")
endif()
