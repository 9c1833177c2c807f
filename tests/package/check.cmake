# Installs ferry, and builds and runs a program against the installed package.
set(work ${FERRY_BUILD}/package-test)
file(REMOVE_RECURSE ${work})

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run(${CMAKE_COMMAND} --install ${FERRY_BUILD} --prefix ${work}/prefix)
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR} -B ${work}/build -DCMAKE_PREFIX_PATH=${work}/prefix
    -DCMAKE_CUDA_COMPILER=${CUDA_COMPILER} -DCMAKE_CXX_COMPILER=${CXX_COMPILER})
run(${CMAKE_COMMAND} --build ${work}/build)
run(${CMAKE_COMMAND} -E env FERRY_BACKEND=host ${work}/build/consumer)

execute_process(COMMAND ${CMAKE_COMMAND} --build ${work}/build --target host_indexes_device
                RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT failed OR NOT log MATCHES "calling a __device__ function")
  message(FATAL_ERROR "nvcc let host code index device memory:\n${log}")
endif()
