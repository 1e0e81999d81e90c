#pragma once

#include <string>

#include "train/node.hpp"
#include "train/settings.hpp"

namespace lockstep::train {

struct Crowd {
  int ranks;
  int ranks_on_node;  // or on a GPU
  std::string place = host_name();
};

// Throws a SettingError that says what would fit, unless `needed` bytes fit in the node's `available`.
void check_fit(const Job& job, const Crowd& crowd, Index needed, Index available);

}  // namespace lockstep::train
