find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp bench/*.cpp bench/*.cu)
add_executable(ferry_command ${sources})
target_include_directories(ferry_command PRIVATE .)
target_link_libraries(ferry_command PRIVATE ferry_internal CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(ferry_command PRIVATE FERRY_BUILD_TYPE="$<CONFIG>"
                                                 FERRY_SANITIZERS="${FERRY_SANITIZE}")
set_target_properties(ferry_command PROPERTIES
                      OUTPUT_NAME ferry
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                      INSTALL_RPATH_USE_LINK_PATH ON)
