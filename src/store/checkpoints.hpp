#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "comm/communicator.hpp"
#include "core/file.hpp"
#include "core/log.hpp"
#include "store/checkpoint_header.hpp"
#include "store/checkpoint_writer.hpp"
#include "store/run_directory.hpp"
#include "store/sharded_state.hpp"

namespace lockstep::store {

class CheckpointReader;

// The checkpoint that a job starts from.
struct Resumed {
  std::filesystem::path path;
  CheckpointHeader header;
  bool is_own = false;                 // in run.dir, and not run.resume_from's
  std::optional<double> save_seconds;  // that it took
};

// Collective. Loads each rank's `owned` ranges, and zeroes the errors and optional tensors that it lacks.
void load_state(const comm::Communicator& ranks, const CheckpointReader& reader, const ShardedState& state);

// A run's checkpoints: which one it resumes from, saving while it trains, and which ones it keeps.
// Calls are collective and throw on all ranks together, unless they say otherwise. Destruction abandons a
// save in flight, and must come before that of the state which the save reads.
class Checkpoints {
 public:
  // Removes what killed saves left behind.
  Checkpoints(const comm::Communicator& ranks, const RunDirectory& directory, const Log& log);

  // In these two, `named` is run.resume_from: a file to start from while the run has no checkpoint of its
  // own, or empty. They return nullopt for a fresh run, set damaged checkpoints aside, and throw InputError
  // if the run has had checkpoints and none is whole.
  //
  // The one that restore would try first. It reads no tensors.
  std::optional<Resumed> newest(const std::string& named);
  // Loads each rank's `owned` ranges from the newest whole checkpoint. Errors that it lacks are zeroed.
  std::optional<Resumed> restore(const ShardedState& state, const std::string& named);
  // Loads the checkpoint of `step` likewise, and only then deletes all later ones.
  Resumed go_back(const ShardedState& state, Index step);

  // For a job that ends: the next goes on from the newest checkpoint up to `step`, or else from the run's
  // start. Later ones are set aside. Returns a sentence that says so. No save may be in flight.
  std::string distrust_after(Index step);

  // Claims the space of the next save, and again after each, so that nothing else can fill the disk. Throws
  // if there is none, not even in place of the expendable checkpoints.
  void claim_space(Index bytes, const Retention& retention);

  // Returns before most of it is written; no other save may be in flight. A full disk takes expendable
  // checkpoints beforehand.
  void begin_save(const CheckpointHeader& header, const ShardedState& state);
  bool is_saving() const { return save_.has_value(); }
  // Not collective. Returns once this rank's state has been read and may change.
  void wait_until_read();
  // The first moves a save along, and without one does not communicate. The second waits for it. They return
  // the seconds of a save that they complete: from beginning to durable, less any wait for a poll. Once it is
  // durable, what `retention` has superseded is deleted, unless the step before the save was skipped.
  std::optional<double> poll(const Retention& retention);
  std::optional<double> finish(const Retention& retention);
  // Not collective. Gives up the claim.
  void release_space() { claim_.reset(); }

 private:
  using Use = std::function<void(const CheckpointReader&)>;

  std::optional<Resumed> use_newest(const std::string& named, const Use& use);
  void set_aside(const std::filesystem::path& path, const std::string& damage) const;
  bool try_to_claim(Index bytes);
  void make_room(Index bytes, const Retention& retention);
  void link_best(Index step) const;
  void delete_checkpoint(Index step) const;
  void follow(const Retention& retention);
  std::optional<double> advance_save(const std::function<bool()>& advance);

  const comm::Communicator& ranks_;
  std::filesystem::path run_;
  Log log_;
  Index claimed_bytes_ = 0;
  std::optional<File> claim_;  // on the root: a nameless file of that size
  Retention retention_;        // the save's thread reads it, once it is publishing
  std::optional<CheckpointWriter> save_;
};

}  // namespace lockstep::store
