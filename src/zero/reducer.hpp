#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "zero/state.hpp"

// How the data-parallel ranks' gradients become one update. The engine knows only a Reducer, and the plan and
// the forecast only its ReducerPlan.
namespace lockstep::zero {

// In round `number`, each rank r below `active_ranks` computes micro-batch k = number * ranks + r.
struct Round {
  Index number;
  int active_ranks;
  bool last;
};

// Owns the gradients, from the backward pass to the update. All ranks make the same calls in the same order,
// also in a round that they sit out. Buffers have the sizes that the ReducerPlan gives.
class Reducer {
 public:
  virtual ~Reducer() = default;

  // The step has `terms` micro-batches.
  virtual void begin_step(optim::Progress done, Index terms, double loss_scale) = 0;

  // In each round, for each group. By ParameterId: what the backward pass writes between begin and send,
  // as model::Pass::gradients.
  virtual std::span<const Tensor> gradients() const = 0;
  virtual void begin(GroupId group, const Round& round, Memory gradient) = 0;
  virtual void send(GroupId group, Memory message, Memory sum) = 0;
  // Waits for what was sent. That frees the buffers above but the last.
  virtual void finish(GroupId group) = 0;
  // Offloaded sums only: fetch comes before send, and release after finish, which starts to store the sum.
  virtual void fetch_sum(GroupId group, const Round& round, Memory fetched_sum) = 0;
  virtual void release_sum(GroupId group) = 0;

  // After the last round, for a group that both `ends` of a pipeline have: adds each one's sum to the
  // other's, a piece at a time.
  virtual void join(GroupId group, comm::Collectives& ends, Memory message) = 0;
  // The squared norms of the step's sum, by ParameterId; or none, to have the step run again. The same
  // collective adds up all ranks' `totals`, in place.
  virtual std::optional<std::span<const double>> end_step(std::span<ExactSum> totals) = 0;
  // Of the same, and the same on all ranks. They do not depend on the layout either.
  virtual std::span<const std::uint64_t> checksums() const = 0;
  // From then on, this rank's shards of that sum are floats in here. Muon replaces some.
  virtual const ShardedBuffer& sums() const = 0;

  // Unless the step is skipped: what can be sent only once the update is known, and then the update.
  virtual void exchange(const optim::Update& /*update*/) {}
  virtual void apply(const optim::Update& update, Memory workspace) = 0;

  // Adds what it keeps from step to step to a checkpoint's tensors.
  virtual void add_saved_state(store::ShardedState& /*tensors*/) const {}
  // Whether this step has used those of the tensors that hold only for this number of ranks.
  virtual bool uses_rank_state() const { return false; }
};

// One rank's bytes on the device for the whole run, and more.
struct ReducerMemory {
  Index sums;        // of gradients
  Index state;       // all else
  Index shared;      // the part of those two that other ranks read
  Index update;      // of the workspace, for Reducer::apply
  Index checkpoint;  // in the file, for all ranks
};

// The bytes of the workspace that a group's gradient takes for a while.
struct GradientWorkspace {
  Index gradient;     // one micro-batch's, until it has been sent
  Index message;      // the node's rounded terms, which take over when it is sent; 0 if none
  Index sum;          // what this rank holds of the sum, from when it is sent until the update
  Index fetched_sum;  // in its place if sums are offloaded: from being fetched until it is stored again
  Index join;         // the message of Reducer::join
};

// A collective at one level of the mesh, or else bytes that a rank reads and writes in its own memory.
struct Message {
  enum Kind { local, reduce_scatter, all_gather };

  Kind kind;
  Index bytes;  // of the level's whole; in a node's sum, of the terms that this rank reads
  Level level = Level::node;
};

// What a reducer will hold and send. It needs neither the other ranks nor the memory.
class ReducerPlan {
 public:
  virtual ~ReducerPlan() = default;

  virtual ReducerMemory memory() const = 0;
  virtual GradientWorkspace workspace(GroupId group) const = 0;

  // The messages of those three calls of the reducer, one after the other, in a typical step.
  virtual std::vector<Message> send(GroupId group, const Round& round) const = 0;
  virtual std::vector<Message> exchange() const { return {}; }
  virtual std::vector<Message> apply() const = 0;

  // Collective. The plan and the arguments must outlive the result.
  virtual std::unique_ptr<Reducer> start(const comm::Axes& axes, comm::Transport& transport,
                                         State& state) const = 0;
};

// What is known of a reducer before a layout is chosen.
struct ReducerKind {
  std::unique_ptr<ReducerPlan> (*plan)(const Sharding& sharding);  // which must outlive the result
  bool allows_sharding = true;                                     // ZeRO stages above 0
  bool sends_gradients = true;                                     // in a typical step
  std::string_view typical_steps;                                  // which those are, if not all
  std::string_view rank_state;  // a name for what it saves that holds for one number of ranks, if anything
};

const ReducerKind& reducer_for(const optim::Settings& optimizer);

}  // namespace lockstep::zero
