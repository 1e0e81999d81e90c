#pragma once

#include "core/index.hpp"

// The ranges of the [zero] keys, which the Megatron front end keeps to as well.
namespace lockstep::input {

constexpr Index kLeastBucket = 1024;
constexpr Index kMostBucket = 1'000'000'000'000;
constexpr Index kMostDepth = 16;
constexpr Index kMostIoBlock = 1 << 30;

}  // namespace lockstep::input
