set(FERRY_TEST_PYTHON "" CACHE FILEPATH
    "Another Python of the same version, such as one with PyTorch, for the package's tests")
mark_as_advanced(FERRY_TEST_PYTHON)

# Adds the tests `name`_host and `name`_cuda. Without a GPU, the second reports itself skipped.
# An optional fourth argument is the Python that runs them.
function(add_pytest name folder variable)
  set(python ${ARGN})
  if(NOT python)
    set(python ${Python_EXECUTABLE})
  endif()
  foreach(backend host cuda)
    add_test(NAME ${name}_${backend}
             COMMAND ${python} -m pytest -q -p no:cacheprovider ${folder}
             WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
    set_tests_properties(${name}_${backend} PROPERTIES
                         ENVIRONMENT "FERRY_BACKEND=${backend};${variable}"
                         SKIP_RETURN_CODE 77 TIMEOUT 900)
  endforeach()
endfunction()
