#pragma once

#include "core/index.hpp"

namespace lockstep::zero {

// [zero]
struct Settings {
  Index stage{};
};

}  // namespace lockstep::zero
