#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/index.hpp"

// What a run directory keeps of faulty nodes: their names, and the checkpoints that they had a part in. Only
// one rank calls these.
namespace lockstep::store {

std::vector<std::string> read_faulty_nodes(const std::filesystem::path& run);
void add_faulty_nodes(const std::filesystem::path& run, const std::vector<std::string>& nodes);

// Moves the checkpoints after `trusted`, which is one of them or 0, into a new folder, and returns that. It
// also gets what it takes to replay them, or to branch from them.
std::filesystem::path move_to_suspects(const std::filesystem::path& run, Index trusted);
bool holds_suspects(const std::filesystem::path& folder);
// Deletes the checkpoints of those folders whose every step the run has computed again. It reports no error.
void delete_overtaken_suspects(const std::filesystem::path& run, Index saved_step);

}  // namespace lockstep::store
