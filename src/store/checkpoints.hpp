#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "store/checkpoint_header.hpp"
#include "store/checkpoint_writer.hpp"
#include "store/run_directory.hpp"
#include "store/sharded_state.hpp"

namespace lockstep::store {

class CheckpointReader;

struct Retention {
  Index keep = 1;                   // the newest
  std::optional<Index> keep_every;  // and those whose step is a multiple of this
};

// A run's checkpoints: which one it resumes from, saving while it trains, and which ones it keeps.
// Calls are collective and throw on all ranks together, unless they say otherwise. Destruction abandons a
// save in flight, and must come before that of the state which the save reads.
class Checkpoints {
 public:
  // Removes what killed saves left behind.
  Checkpoints(const comm::Communicator& ranks, const RunDirectory& directory, Retention retention,
              const Log& log);

  // In these two, `named` is run.resume_from: a file to start from while the run has no checkpoint of its
  // own, or empty. They return nullopt for a fresh run, set damaged checkpoints aside, and throw InputError
  // if the run has had checkpoints and none is whole.
  //
  // The header of the checkpoint that restore would try first. It reads no tensors.
  std::optional<CheckpointHeader> newest_header(const std::string& named);
  // Loads each rank's `owned` ranges from the newest whole checkpoint. Errors that it lacks are zeroed.
  std::optional<CheckpointHeader> restore(const ShardedState& state, const std::string& named);

  // Throws if one more checkpoint does not fit, and warns if those that are to be kept do not.
  void check_space(Index state_bytes);

  // Returns quickly, after finishing a save that is still in flight.
  void begin_save(const CheckpointHeader& header, const ShardedState& state);
  // Not collective. Returns once this rank's state has been read and may change.
  void wait_until_read();
  // Moves a save in flight along. Without one, it does not communicate.
  void poll();
  // Returns once no save is in flight.
  void finish();

  // Not collective, but equal on all ranks: from beginning to durable, less any wait for a poll. At first 0.
  double longest_save_seconds() const { return longest_save_seconds_; }

 private:
  using Use = std::function<void(const CheckpointReader&)>;
  struct Start {
    std::filesystem::path path;
    CheckpointHeader header;
    bool is_own;
  };

  std::optional<Start> use_newest(const std::string& named, const Use& use);
  void set_aside(const std::filesystem::path& path, const std::string& damage) const;
  void delete_superseded(Index newest) const;
  void advance_save(const std::function<bool()>& advance);

  const comm::Communicator& ranks_;
  std::filesystem::path run_;
  Retention retention_;
  Log log_;
  double longest_save_seconds_ = 0;
  std::optional<CheckpointWriter> save_;
};

}  // namespace lockstep::store
