#include "core/version.hpp"

#include "generated/commit.hpp"

namespace lockstep {

std::string_view version() { return LOCKSTEP_VERSION; }

std::string_view commit() { return kCommit; }

}  // namespace lockstep
