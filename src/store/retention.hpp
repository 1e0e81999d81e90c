#pragma once

#include <optional>
#include <vector>

#include "core/index.hpp"

namespace lockstep::store {

// Which of a run's checkpoints stay, by their steps.
struct Retention {
  Index keep = 3;
  std::vector<Index> milestones;  // never deleted
  // Saved by the clock. They give way to the others, so that a user's series is not pushed out.
  std::vector<Index> timed;
  Index healthy = 0;  // the newest that was saved with a sound loss; 0: none
  // The one before that, until its weights have been used: their last update may be the ruinous one. It is
  // `healthy` itself if a validation has used them.
  Index healthy_before = 0;

  // Makes milestones of the multiples of `every` among `steps`.
  void mark_milestones(const std::vector<Index>& steps, std::optional<Index> every);
  void mark_timed(Index step);

  // In these two, `steps` are the checkpoints that exist, oldest first. The newest, the milestones and the
  // healthy ones, or the oldest while none is healthy, are never among the results.
  //
  // All the others, in the order in which a full disk takes them.
  std::vector<Index> expendable(const std::vector<Index>& steps) const;
  // Those of them that `keep` does not cover.
  std::vector<Index> superseded(const std::vector<Index>& steps) const;

  bool operator==(const Retention&) const = default;
};

}  // namespace lockstep::store
