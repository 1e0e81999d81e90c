#pragma once

#include "model/settings.hpp"

namespace lockstep::model {

// On a CPU, a sum that tensor ranks would share is always formed in this many parts: 1, 2, 4 or 8. So all
// tensor sizes that divide it give the same bits.
int tensor_parts(const Settings& settings);

}  // namespace lockstep::model
