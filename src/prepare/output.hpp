#pragma once

#include <string>
#include <vector>

#include "prepare/settings.hpp"

namespace lockstep::prepare {

// Throws InputError if the prefix is none, or if writing there would lose one of `inputs` or, unasked, a file
// that we did not write.
void check_output(const Settings& settings, const std::vector<std::string>& inputs);

}  // namespace lockstep::prepare
