#pragma once

#include <algorithm>
#include <vector>

#include "core/index.hpp"

namespace lockstep {

// In rising order.
inline std::vector<Index> divisors_up_to(Index number, Index most) {
  std::vector<Index> divisors;
  for (Index divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

}  // namespace lockstep
