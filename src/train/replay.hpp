#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <vector>

#include "train/run.hpp"

namespace lockstep::train {

// What a run has recorded of its steps.
struct RunRecord {
  std::filesystem::path dir;
  std::map<Index, std::filesystem::path> checkpoints;  // by step
  std::vector<std::uint64_t> fingerprints;             // likewise; 0: none
};

// Computes the steps after `from` through `to` again, and writes no file. There must be checkpoints of
// `from`, unless it is 0, and of the phases' ends between. At the first difference it throws an error that
// says where.
void replay(const comm::Communicator& ranks, const plan::Machine& machine, const DataSources& sources,
            const Request& request, const RunRecord& record, Index from, Index to, const Log& log);

}  // namespace lockstep::train
