# Adds the tests `name`_host and `name`_cuda. Without a GPU, the second reports itself skipped.
function(add_pytest name folder variable)
  foreach(backend host cuda)
    add_test(NAME ${name}_${backend}
             COMMAND ${Python_EXECUTABLE} -m pytest -q -p no:cacheprovider ${folder}
             WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
    set_tests_properties(${name}_${backend} PROPERTIES
                         ENVIRONMENT "FERRY_BACKEND=${backend};${variable}"
                         SKIP_RETURN_CODE 77 TIMEOUT 900)
  endforeach()
endfunction()
