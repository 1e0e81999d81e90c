#pragma once

#include <span>
#include <vector>

#include "core/index.hpp"

namespace lockstep::prepare {

// Consecutive files, which the first of some consecutive ranks reads and all of them encode.
struct Group {
  Range files;
  Range ranks;
};

// As many groups as keep the ranks about equally busy, by the files' sizes: with enough files, one for each
// rank.
std::vector<Group> form_groups(std::span<const Index> sizes, Index ranks);

}  // namespace lockstep::prepare
