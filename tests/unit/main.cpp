#include <gtest/gtest.h>

#include "comm/world.hpp"
#include "ops/device.hpp"

// Tests that need ranks use comm::Communicator::self().
int main(int argc, char** argv) {
  const lockstep::comm::World world;
  // More threads than a test has tasks for, and no power of two.
  const lockstep::ops::Device device(3);
  ::testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
