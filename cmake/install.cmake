include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ferry)

install(TARGETS ferry EXPORT ferry-targets)
install(DIRECTORY include/ferry TYPE INCLUDE)
install(EXPORT ferry-targets NAMESPACE ferry:: DESTINATION ${package_dir})
# Every release keeps the programs of the earlier ones working.
write_basic_package_version_file(ferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/ferry-config.cmake cmake/ferry-toolkit.cmake
              ${PROJECT_BINARY_DIR}/ferry-config-version.cmake
        DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)

if(FERRY_BUILD_TOOLS)
  install(TARGETS ferry_command)
endif()
