#pragma once

#include <string_view>

namespace lockstep {

// As in "0.1.0".
std::string_view version();

// The commit that was built, with "-modified" if the sources differed from it; or "unknown".
std::string_view commit();

}  // namespace lockstep
