#pragma once

#include <optional>
#include <vector>

#include "comm/axes.hpp"
#include "core/random.hpp"
#include "optim/optimizer.hpp"
#include "zero/gradients.hpp"
#include "zero/offload_pipeline.hpp"
#include "zero/signs.hpp"
#include "zero/weights.hpp"

namespace lockstep::zero {

// This rank's shard of one tensor: what it saves and loads.
struct OwnedPart {
  ParameterId parameter;
  Range elements;
  Stored weights;  // the masters
  std::vector<Stored> moments;
};

// A rank's part of the weights, gradients and moments. All calls that are not const are collective.
class State {
 public:
  // All is zero at first. The arguments must outlive it.
  State(const comm::Axes& axes, comm::Transport& transport, const Sharding& sharding,
        const ops::Kernels& kernels);
  State(const State&) = delete;
  ~State() { collectives_.finish(); }

  Weights& weights() { return weights_; }
  Gradients& gradients() { return gradients_; }

  // Draws the first weights.
  void initialise(RandomKey key);

  // Of the step's gradient sum, by ParameterId.
  std::span<const double> squared_norms();
  // Comes before an update that measures.
  void measure(const optim::Update& update);
  // Comes before a compressed update.
  void exchange_signs(const optim::Update& update);
  // `buffer` has Sharding::update_workspace bytes. Then call share_update, which starts what acquire will
  // wait for.
  void update(const optim::Update& update, Memory buffer);
  void share_update();

  // By ParameterId. After writing to them, call share_owned_parts.
  std::vector<OwnedPart> owned_parts() const;
  void share_owned_parts();
  // By ParameterId, or empty if the rule never compresses.
  std::vector<Errors> errors() const;

 private:
  struct Measures {
    BlockNorms weights, directions;

    optim::SquaredNorms of(ParameterId id) const { return {weights.of(id), directions.of(id)}; }
  };

  // What a pass of an update does with each buffer.
  struct Accesses {
    Operand sums;
    Operand::Access masters, moments, rounded;
  };

  bool has_masters() const { return sharding_.masters() != Placement::none; }
  const ShardedBuffer& masters() const { return has_masters() ? masters_ : weights_.buffer(); }
  Range all_groups() const { return {0, sharding_.layout().group_count()}; }
  // Calls visit(Segment, optim::Slice) for this `placement` of `groups`, in memory that `tier` can reach.
  template <class Visit>
  void for_each_slice(Tier tier, Placement placement, Range groups, const Accesses& accesses,
                      const Visit& visit);
  void share_optimizer_state();

  const comm::Communicator& ranks_;
  comm::Collectives& collectives_;
  const Sharding& sharding_;
  const ops::Kernels& kernels_;
  Storage storage_;
  Weights weights_;
  ShardedBuffer masters_;
  ShardedBuffer moments_;
  Gradients gradients_;
  ShardedBuffer gathered_sums_;  // where a rank updates more than its shard, one group at a time
  OffloadPipeline to_device_, to_host_;
  std::optional<Signs> signs_;
  std::optional<Measures> measures_;
};

}  // namespace lockstep::zero
