if(FERRY_BUILD_TESTS)
  add_test(NAME example_without_gpu COMMAND example_round_trip)
  set_tests_properties(example_without_gpu PROPERTIES ENVIRONMENT FERRY_BACKEND=host)
endif()
