#include <ferry/device.hpp>

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

int main(int count, char** words) {
  // Unless told otherwise, run more threads than a small machine has CPUs, to vary their order.
  setenv("FERRY_THREADS", "6", 0);
  testing::InitGoogleTest(&count, words);
  if (ferry::device_count() == 0) {
    std::cout << "There is no GPU; FERRY_BACKEND=host runs the tests without one.\n";
    return 77;
  }
  return RUN_ALL_TESTS();
}
