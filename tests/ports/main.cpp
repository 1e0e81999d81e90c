#include <gtest/gtest.h>

#include <iostream>

#include "ops/device.hpp"
#include "ops/kernels.hpp"

// Takes the name of the kernels that this processor should get, since the tests would only skip missing ones.
int main(int argc, char** argv) {
  const lockstep::ops::Device device(1);
  ::testing::InitGoogleTest(&argc, argv);
  const std::string_view found = name_of(lockstep::ops::widest_instruction_set());
  if (argc == 2 && argv[1] == found) return RUN_ALL_TESTS();
  std::cerr << "usage: port-tests KERNELS, which on this processor are " << found << '\n';
  return 2;
}
