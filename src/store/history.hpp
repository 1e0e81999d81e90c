#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/handover.hpp"
#include "core/index.hpp"
#include "data/position.hpp"

namespace lockstep::store {

// A validation, and the checkpoint of its step.
struct Validated {
  Index step = 0;  // 0: none
  double loss = 0;
  std::uint64_t samples = 0;  // a hash of them: losses on other ones are not comparable

  bool operator==(const Validated&) const = default;
};

// Nodes that computed none of a run's steps up to `step`.
struct Join {
  Index step = 0;
  std::vector<std::string> nodes;

  bool operator==(const Join&) const = default;
};

// Which of a run's checkpoints stay, by their steps.
struct Retention {
  Index keep = 3;
  std::vector<Index> milestones;  // never deleted
  // Saved by the clock, or only as the best. They give way to the others, so that a user's series is not
  // pushed out.
  std::vector<Index> timed;
  Index healthy = 0;  // the newest that was saved with a sound loss; 0: none
  // The one before that, until its weights have been used: their last update may be the ruinous one. It is
  // `healthy` itself if a validation has used them.
  Index healthy_before = 0;
  Validated best;
  bool is_past_best = false;  // the latest validation was no better
  // With train.rollback_every, the one that a spike leads back to, and one that is to take its place; 0:
  // none.
  Index return_point = 0;
  Index next_return_point = 0;
  // Oldest first. If a node proves faulty, the run goes back to the checkpoint from before it joined.
  std::vector<Join> joins;

  // Makes milestones of the multiples of `every` among `steps`.
  void mark_milestones(const std::vector<Index>& steps, std::optional<Index> every);
  void mark_timed(Index step);
  // Whether a checkpoint of its step would be the best. A validation of other samples starts afresh, and an
  // earlier best that the run has not regained becomes a milestone.
  bool compare_with_best(const Validated& validation);
  // For a job that goes on from `step`. There are only a few joins, so a node may count as having come
  // earlier than it did. Without `keeps`, no further checkpoint is kept for these.
  void add_nodes(Index step, const std::vector<std::string>& nodes, bool keeps);
  // The last step that none of them had a part in.
  Index step_before(const std::vector<std::string>& nodes) const;
  // Forgets what followed the return point, whose own retention was `then`.
  void go_back(const Retention& then);

  // In these two, `steps` are the checkpoints that exist, oldest first. The newest, the best, the
  // milestones, the return points and the healthy ones, or the oldest while none is healthy, are never among
  // the results.
  //
  // All the others, in the order in which a full disk takes them. Those of the joins come last.
  std::vector<Index> expendable(const std::vector<Index>& steps) const;
  // Those of them that neither `keep` nor a join covers.
  std::vector<Index> superseded(const std::vector<Index>& steps) const;

  bool operator==(const Retention&) const = default;
};

// How the training loss has fared; train/health.hpp judges it.
struct LossRecord {
  Index steps = 0;  // that `recent` has seen
  double recent = 0;
  double lowest = 0;  // of `recent`, after `lowest_steps` of those
  Index lowest_steps = 0;
  double last = 0;
  double jitter = 0;  // the mean distance from one step's loss to the next
  double jitter_at_lowest = 0;
  Index skipped_in_a_row = 0;       // for a loss or a gradient that was not finite
  bool validation_is_lost = false;  // the latest was that of no working model
  Index spike_steps = 0;            // with a high loss, since the mean was last sound

  bool operator==(const LossRecord&) const = default;
};

// The run went back `from` one step `to` an earlier one, and skipped the samples of those between.
struct Rollback {
  Index from = 0;
  Index to = 0;
  Index skipped_samples = 0;
  double loss = 0;  // the recent mean, at `from`

  bool operator==(const Rollback&) const = default;
};

// What holds only for the directory that the run was in, and so not for a branch of it.
struct DirectoryHistory {
  Retention retention;
  // The latest saves, on `save_ranks` ranks.
  std::vector<double> save_seconds;
  Index save_ranks = 0;
  // run.monitor_csv_dir, and where within it this run's rows are.
  std::string monitor_csv_dir, monitor_csv_folder;
  std::string monitor_owner;  // the run directory that claimed the folder, which tells a copy from a move
  // The run.dir, the file and the step of the checkpoint that this run began with; empty if it is no branch.
  std::string parent, parent_checkpoint;
  Index parent_step = 0;
  std::vector<Rollback> rollbacks;
  Index rollbacks_in_a_row = 0;  // since the return point last got past a spike
  Index changed_after = 0;       // the last step after which a job took up other settings, data or kernels

  void add_save(double seconds);
  // The longest of them, or 0.
  double save_time() const;

  bool operator==(const DirectoryHistory&) const = default;
};

// The part of a run's past that today's settings could only guess at.
struct History {
  data::Position data;
  Index planned_steps = 0;  // train.steps, also where it followed from another key
  Handover handover;
  std::vector<std::string> spent_permissions;  // of a run.allow_changes that stands in the parameter file
  LossRecord loss;
  double initial_valid_loss = -1;  // of model.from's weights; negative: none
  std::uint64_t reference = 0;     // with DPO, the checksum of the run's kReferenceFile
  DirectoryHistory directory;

  bool operator==(const History&) const = default;
};

std::string to_json_text(const History& history);
// Throws Damage.
History parse_history(const std::string& json);

}  // namespace lockstep::store
