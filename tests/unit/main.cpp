#include <gtest/gtest.h>

#include "comm/world.hpp"

// Tests that need ranks use comm::Communicator::self().
int main(int argc, char** argv) {
  const lockstep::comm::World world;
  ::testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
