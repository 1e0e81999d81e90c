#pragma once

#include "comm/mesh.hpp"
#include "ops/kernels.hpp"
#include "optim/settings.hpp"
#include "zero/layout.hpp"
#include "zero/settings.hpp"
#include "zero/shard_mesh.hpp"

namespace lockstep::zero {

constexpr Index kFloatBytes = sizeof(float);

// This rank's place among the data-parallel ranks, and the rounds of micro-batches in a step.
struct DataParallel : comm::ProcessGroup {
  Index rounds;
  int expert_ranks = 1;  // unless it is 1, those of a shard group, on nodes of one size
};

// Which of a group's trained tensors a buffer is for.
enum class Members { all, elementwise, orthogonalised };

// Numbers the blocks of trained tensors that a rank has in some placement.
struct BlockNumbers {
  struct OfTensor {
    GroupId group = 0;
    Range blocks;
    Index origin = 0;  // the number that its first block would have
  };

  std::vector<OfTensor> tensors;
  Index count = 0;
};

// The bytes that a rank keeps in one tier.
struct TierBytes {
  Index weights;
  Index masters;
  Index moments;
  Index gradient_sums;
  Index buffers;  // staging and bounce buffers

  Index total() const { return weights + masters + moments + gradient_sums + buffers; }
};

// What a rank holds, when and where. The ZeRO stages differ only here:
//
//   stage   trained weights   frozen weights   moments
//     0     replicated        node_shared      replicated
//    1, 2   replicated        node_shared      sharded
//     3     group_sharded     group_sharded    sharded      node_shared, if a shard group is one node
//
// Gradient sums are group_sharded in every stage. Beside 16-bit weights there are master weights in fp32,
// which go with the moments. Frozen groups have neither. Offload puts masters and moments in another tier,
// and at stage 3 weights and gradient sums too. Muon's tensors have a momentum in place of the moments, which
// is always sharded.
//
// With expert parallelism, the ranks of a shard group each have other experts, whole. Those are sharded only
// among the replicas, and never gathered.
class Sharding {
 public:
  // The settings' shard groups must be possible.
  Sharding(const model::ParameterList& parameters, const Settings& settings, Precision precision,
           optim::Footprint optimizer, DataParallel place, ops::Target target);
  Sharding(const Sharding&) = delete;  // its members refer to each other

  const Layout& layout() const { return layout_; }
  const Settings& settings() const { return settings_; }
  Precision precision() const { return precision_; }
  Index moment_count() const { return optimizer_.moments; }
  bool measures_updates() const { return optimizer_.measures; }
  const DataParallel& place() const { return place_; }
  const ShardMesh& mesh() const { return mesh_; }

  // Of the trained groups, or of any one.
  Placement weights() const { return weights_; }
  Placement weights(GroupId group) const {
    if (layout_.is_expert_parallel(group) && !offloads_weights()) return Placement::replicated;
    return group < layout_.trained_groups() ? weights_ : frozen_;
  }
  // A rank updates the weights whose moments it has.
  Placement moments() const { return moments_; }
  // In fp32 the weights are their own masters, unless they stay on a GPU while its host updates them.
  Placement masters() const {
    const bool stay_behind = update_tier() == Tier::host && weights_tier() == Tier::device;
    return precision_ != Precision::fp32 || stay_behind ? moments_ : Placement::none;
  }
  // Its gradient is added up from parts, and a row of it may rise very far from one step to the next.
  bool is_table(GroupId group) const {
    return layout_.parameters().gradient_type(group) == model::GradientType::fp32;
  }
  // The type in which the backward pass writes the group's gradient.
  Precision gradient_precision(GroupId group) const { return is_table(group) ? Precision::fp32 : precision_; }
  // That an element's sum takes in memory. A table's has two, unless one kernel adds all its terms.
  Index words(GroupId group) const {
    return is_table(group) &&
                   (place_.rounds > 1 || mesh_.nodes().nodes() > 1 || layout_.parameters().is_joined(group))
               ? 2
               : 1;
  }

  int expert_ranks() const { return place_.expert_ranks; }
  // That divide the group's tensors. In a round, each forms a term of its gradient for all their
  // micro-batches.
  int expert_ranks(GroupId group) const { return layout_.is_expert_parallel(group) ? expert_ranks() : 1; }
  bool is_expert_parallel(const model::Parameter& parameter) const {
    return parameter.expert && expert_ranks() > 1;
  }

  // Of masters and moments; and of weights and sums.
  Tier optimizer_tier() const { return settings_.offload.optimizer; }
  Tier weights_tier() const { return settings_.offload.weights; }
  bool offloads_weights() const { return weights_tier() != Tier::device; }
  // Within a node a gather is quick, so an offloaded shard's waits until the weights are needed.
  bool gathers_late() const { return offloads_weights() && mesh_.size(Level::group) == 1; }
  bool uses(Tier tier) const { return optimizer_tier() == tier || weights_tier() == tier; }
  // Where the update runs: on a GPU's host if the moments have left the GPU, and else on the device.
  Tier update_tier() const {
    return has_host_ && optimizer_tier() != Tier::device ? Tier::host : Tier::device;
  }

  const Shards& shards(GroupId group) const { return shards_[group]; }
  Range range(Placement placement, GroupId group) const { return shards_[group].range(placement); }
  Range range(Placement placement, GroupId group, Members members) const;
  Range owned(GroupId group) const { return range(Placement::sharded, group); }
  // Of the trained groups: together, and in the largest.
  Index elements(Placement placement, Members members = Members::all) const;
  Index largest(Placement placement, bool with_frozen = false) const;
  Index float_bytes(Placement placement) const { return elements(placement) * kFloatBytes; }
  Index blocks(Placement placement) const { return number_blocks(placement).count; }
  // Of all trained groups, or only of those that are or are not expert-parallel.
  BlockNumbers number_blocks(Placement placement, std::optional<bool> expert_parallel = {}) const;

  // Of the gradient sums of one group, or all that this rank holds.
  Index sum_bytes(Placement placement, GroupId group) const {
    return words(group) * range(placement, group).size() * kFloatBytes;
  }
  Index sum_bytes() const;
  // For the sums that arrive at that level.
  Index inbox_bytes(Level level) const;

  // Of the weights in one group, or in all groups that are placed so.
  Index weight_bytes(Placement placement, GroupId group) const {
    return range(placement, group).size() * bytes_per_element(layout_.weight_precision(group));
  }
  Index weight_bytes(Placement placement) const;
  // This rank's, with its share of those that the node has in common.
  Index weight_bytes() const;
  Index master_bytes() const { return float_bytes(masters()); }
  Index moment_bytes() const {
    return elements(moments_, Members::elementwise) * moment_count() * kFloatBytes;
  }
  Index momentum_bytes() const { return elements(Placement::sharded, Members::orthogonalised) * kFloatBytes; }
  // Gradient sums count only if they are offloaded. On the device they are the reducer's.
  TierBytes bytes_in(Tier tier) const;
  // Of an OffloadPipeline: the most elements in a piece, and the room for those in one staging buffer.
  Index piece_elements() const { return piece_elements_; }
  Index staging_bytes(Tier tier) const;
  // Of each buffer between the disk and a GPU.
  Index bounce_bytes() const;
  Index disk_bytes_in_update() const;  // read and written

  // The weights that other ranks read.
  comm::MessageMemory message_memory() const;
  // Of the workspace, for a group's weights from prefetch to release.
  Index gathered_bytes(GroupId group) const;

 private:
  bool has_host_;  // apart from the device
  ShardMesh mesh_;
  Settings settings_;
  Layout layout_;
  std::vector<Shards> shards_;  // by group
  Precision precision_;
  optim::Footprint optimizer_;
  DataParallel place_;
  Placement weights_;
  Placement frozen_;
  Placement moments_;
  Index piece_elements_ = 0;
};

}  // namespace lockstep::zero
