#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/index.hpp"

namespace lockstep::testing {

using Points = std::vector<std::pair<Index, float>>;

// The scalars in a directory's TensorBoard files, by tag, in the order in which TensorBoard meets them.
std::map<std::string, Points> read_events(const std::filesystem::path& directory);

}  // namespace lockstep::testing
