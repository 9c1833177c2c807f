cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX CUDA)

find_package(ferry 0.1 REQUIRED)

add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE ferry::ferry)

add_library(host_indexes_device OBJECT EXCLUDE_FROM_ALL host_indexes_device.cu)
target_link_libraries(host_indexes_device PRIVATE ferry::ferry)
