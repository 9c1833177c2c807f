# Installs a prefix that can be moved. In a wheel, the package's folder is that prefix.
set(private_dir ${CMAKE_INSTALL_LIBDIR}/ferry)

# `path_to_private` leads from the installed file to the libraries that are installed with it.
function(install_with_dependencies target path_to_private)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/${path_to_private})
  # The older kind of path also serves those libraries' own dependencies.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
  install(TARGETS ${target} ${ARGN} RUNTIME_DEPENDENCY_SET ferry_dependencies LIBRARY DESTINATION ${destination})
endfunction()

if(FERRY_BUILD_TOOLS)
  set(destination ${private_dir})
  install_with_dependencies(ferry_command ${ferry_private_from_command})
  foreach(library ferry-preload ferry-run ferry-trace)
    if(TARGET ${library})
      install_with_dependencies(${library} .)
    endif()
  endforeach()
endif()

if(SKBUILD)
  set(destination .)
  install_with_dependencies(ferry_python ${private_dir})
else()
  set(destination ${CMAKE_INSTALL_LIBDIR})
  install_with_dependencies(ferry ferry EXPORT ferry-targets)
  set(left_to_the_system POST_EXCLUDE_REGEXES "^(/usr)?/lib")

  include(CMakePackageConfigHelpers)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ferry)
  install(DIRECTORY include/ferry TYPE INCLUDE)
  install(EXPORT ferry-targets NAMESPACE ferry:: DESTINATION ${package_dir})
  # Every release keeps the programs of the earlier ones working.
  write_basic_package_version_file(ferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES cmake/ferry-config.cmake cmake/ferry-toolkit.cmake
                ${PROJECT_BINARY_DIR}/ferry-config-version.cmake
          DESTINATION ${package_dir})
  install(FILES LICENSE TYPE DOC)

  file(RELATIVE_PATH include_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  list(GET CUDAToolkit_INCLUDE_DIRS 0 toolkit_include_dir)
  configure_file(cmake/ferry.pc.in ferry.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/ferry.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

install(RUNTIME_DEPENDENCY_SET ferry_dependencies DESTINATION ${private_dir} COMPONENT dependencies
        PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\." ${left_to_the_system})
