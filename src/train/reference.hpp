#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "batch/stop_rules.hpp"
#include "engine/engine.hpp"
#include "store/checkpoints.hpp"

namespace lockstep::train {

// DPO's reference: the log-probability of each reply under the run's initial weights. One forward pass over
// all pairs before the first step takes the place of a second model. A file in the run's directory keeps the
// result, and the checkpoints name that by its checksum. Calls are collective, and do nothing without pairs.
class Reference {
 public:
  struct Context {
    const Job& job;
    engine::Engine& engine;  // which has the initial weights, unless the run has resumed
    batch::StopRules& stop_rules;
    store::RunDirectory& directory;
    const Log& log;
  };

  // Changes no file. Throws InputError if the run that `resumed` continues has not kept all that `sets` need.
  Reference(const comm::Communicator& ranks, std::vector<data::PairSet> sets, const RunSettings& run,
            const std::optional<store::Resumed>& resumed);

  // Computes what is missing and lends it all to the engine, or else returns why it stopped.
  std::optional<batch::Stop> complete(const Context& context, store::History& history);
  // In its place, for a replay: lends the engine what the run has computed, or throws InputError.
  void lend_saved(const std::filesystem::path& run_dir, engine::Engine& engine);

 private:
  std::string read(const std::filesystem::path& run_dir) const;
  void write(const RunSettings& run, const std::string& bytes) const;
  // Returns the first set that they lack, or null.
  const data::PairSet* take(const std::string& bytes);
  std::string serialised(Index samples) const;
  Index samples() const;
  std::uint64_t identity() const;

  // Returns whether that has changed a value.
  bool compute(engine::Engine& engine, Range samples);
  Index take_earlier_work(const Context& context);

  const comm::Communicator& ranks_;
  std::vector<data::PairSet> sets_;
  std::vector<float> values_;  // [pairs, chosen and rejected]
  bool is_resumed_;
  std::string inherited_;  // the file of the run that this one branches from, until it has a copy
};

}  // namespace lockstep::train
