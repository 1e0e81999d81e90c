#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "interchange/saved_model.hpp"

// Both are collective, and throw InputError on all ranks together.
namespace lockstep::interchange {

// The mean of the models' weights, with everything else from the last. They must compute the same function of
// their weights, on the same ids.
SavedModel open_average(const comm::Communicator& ranks, std::span<const std::filesystem::path> paths);

// A run's newest checkpoints, oldest first. The run stands for the very newest, since opening it checks more.
std::vector<std::filesystem::path> last_checkpoints(const comm::Communicator& ranks,
                                                    const std::filesystem::path& run, Index count);

}  // namespace lockstep::interchange
