#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "comm/axes.hpp"
#include "core/random.hpp"
#include "model/weights.hpp"
#include "optim/optimizer.hpp"
#include "store/sharded_state.hpp"
#include "zero/block_norms.hpp"
#include "zero/offload_pipeline.hpp"
#include "zero/weights.hpp"

namespace lockstep::zero {

using model::ReadWeights;

struct GivenWeights {
  std::function<bool(const model::Parameter& parameter)> has;  // empty: it has none
  ReadWeights read;
};

// This rank's shard of one tensor: what it saves and loads.
struct OwnedPart {
  ParameterId parameter;
  Range elements;
  Extent weights;  // the masters, if it has any
  std::vector<Extent> moments;
};

// For a checkpoint: `values` are the elements `owned` of a tensor of this shape.
store::ShardedTensor saved_tensor(std::string path, std::vector<Index> shape, Range owned,
                                  const Extent& values);

// What a pass over the optimizer's state does with each part of an optim::Slice.
struct Accesses {
  const ShardedBuffer* sums;  // to read, if any
  Operand::Access masters, moments, rounded;
};

// A rank's part of the weights and the optimizer's state. All calls that change it are collective.
class State {
 public:
  // All is zero at first. The arguments must outlive it.
  State(const comm::Axes& axes, comm::Transport& transport, const Sharding& sharding,
        const optim::Settings& optimizer, const ops::Kernels& kernels);
  State(const State&) = delete;

  Weights& weights() { return weights_; }

  // The first weights: drawn unless `given` has them, or read `piece` elements at a time.
  void initialise(RandomKey key, const GivenWeights& given = {});
  void load(const ReadWeights& read, Index piece = kLongPiece);
  // By ParameterId, and as a checkpoint and its base name them. After writing to any, call share_owned_parts.
  std::vector<OwnedPart> owned_parts() const;
  store::ShardedState saved_state() const;
  // What the run has rounded is read from `source` again, so that a base holds the original.
  store::ShardedState base_state(const ReadWeights& source = {}) const;
  // Writing to that leaves the quantised tensors out, since their shards are not runs of the base's elements.
  void load_quantised(const ReadWeights& read);
  void share_owned_parts();

  // An update from fp32 sums: `measure` takes this rank's shards, and `apply` as much as it has moments for.
  // Then share_update starts what Weights::acquire will wait for.
  void measure(const optim::Update& update, const ShardedBuffer& sums);
  void apply(const optim::Update& update, Range groups, const ShardedBuffer& sums);
  void share_update();

  // The rest is for reducers. This visits that `placement` of `groups`, in memory that `tier` can reach.
  void for_each_slice(Tier tier, Placement placement, Range groups, const Accesses& accesses,
                      const std::function<void(const Segment&, const optim::Slice&)>& visit);
  // For Muon: visits ranges of this rank's shards that cover its tensors, on the device.
  using VisitMomentum = std::function<void(GroupId, Range, Vector<float> sums, Vector<float> momentum)>;
  void for_each_momentum(Range groups, Operand sums, Operand::Access momentum, const VisitMomentum& visit);
  Range trained() const { return {0, sharding_.layout().trained_groups()}; }
  const ShardGroups& shard_groups() const { return shard_groups_; }
  Storage& storage() { return storage_; }
  const optim::Settings& optimizer() const { return optimizer_; }
  const ops::Kernels& kernels() const { return kernels_; }

 private:
  static constexpr Index kLongPiece = Index{1} << 21;

  struct Measures {
    BlockNorms weights, directions;

    optim::SquaredNorms of(ParameterId id) const { return {weights.of(id), directions.of(id)}; }
  };

  bool has_masters() const { return sharding_.masters() != Placement::none; }
  const ShardedBuffer& masters() const { return has_masters() ? masters_ : weights_.buffer(); }
  void load_part(const OwnedPart& part, const ReadWeights& read, Index piece) const;
  void share_optimizer_state();

  const comm::Axes& axes_;
  ShardGroups shard_groups_;
  comm::Collectives* owners_ = nullptr;  // in the order of their shards, where they replicate the moments
  const Sharding& sharding_;
  const optim::Settings& optimizer_;
  const ops::Kernels& kernels_;
  Storage storage_;
  Weights weights_;
  ShardedBuffer masters_;
  ShardedBuffer moments_;
  ShardedBuffer momentum_;
  OffloadPipeline on_device_, on_host_;
  std::optional<Measures> measures_;
};

}  // namespace lockstep::zero
