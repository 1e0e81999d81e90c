#pragma once

#include "comm/mesh.hpp"
#include "core/precision.hpp"
#include "optim/settings.hpp"
#include "zero/layout.hpp"
#include "zero/settings.hpp"
#include "zero/sign_layout.hpp"

namespace lockstep::zero {

// This rank's place among the data-parallel ranks, and the rounds of micro-batches in a step.
struct DataParallel : comm::ProcessGroup {
  Index rounds;
  bool beside_others = false;  // a node may also have ranks with other parts of the model
};

// How much of each group a rank keeps for the whole run.
enum class Placement {
  none,
  sharded,
  replicated,
  node_shared,  // a shard, which lies beside the others in the node's memory, where all ranks read the whole
};

// The bytes that a group borrows from the step for a while.
struct WorkspaceBytes {
  Index gathered;     // its weights, from prefetch to release
  Index gradient;     // one micro-batch's, until it has been sent
  Index message;      // its rounded copy, which takes over when it is sent; 0 if it needs none
  Index inbox;        // terms and sums from other nodes, until they have been added
  Index sum;          // this rank's shard of the gradient, from when it is sent until the update
  Index fetched_sum;  // in its place if sums are offloaded: from being fetched until it is stored again
};

// The bytes that a rank keeps in one tier.
struct TierBytes {
  Index weights;
  Index masters;
  Index moments;
  Index gradient_sums;
  Index buffers;  // through which the other tiers' pass

  Index total() const { return weights + masters + moments + gradient_sums + buffers; }
};

// What a rank holds, when and where. The ZeRO stages differ only here:
//
//   stage   weights   moments   gradient sums
//     0      whole     whole       shard
//    1, 2    whole     shard       shard
//     3      shard     shard       shard      on one node, weights are in common, and never gathered
//
// Sums are sharded in every stage, since only an owner can add a gradient's terms in one order. Beside 16-bit
// weights there are master weights in fp32, which go with the moments.
//
// Offload gives masters and moments another tier, and at stage 3 weights and sums too.
class Sharding {
 public:
  Sharding(const model::ParameterList& parameters, const Settings& settings, Precision precision,
           optim::Footprint optimizer, DataParallel place);

  const Layout& layout() const { return layout_; }
  const SignLayout& signs() const { return signs_; }
  const Settings& settings() const { return settings_; }
  Precision precision() const { return precision_; }
  Index moment_count() const { return optimizer_.moments; }
  bool measures_updates() const { return optimizer_.measures; }
  const DataParallel& place() const { return place_; }

  Placement weights() const { return weights_; }
  // A rank updates the weights whose moments it has.
  Placement moments() const { return moments_; }
  // In fp32 the weights are their own masters, unless they stay on a GPU while its host updates them.
  Placement masters() const {
    const bool stay_behind = update_tier() == Tier::host && weights_tier() == Tier::device;
    return precision_ != Precision::fp32 || stay_behind ? moments_ : Placement::none;
  }
  // Sums that are formed once a step take the place of activations that the backward pass is done with.
  Placement sums() const {
    const bool once = place_.rounds == 1 || adds_locally();
    return once && !forms_in_sums() && !offloads_weights() ? Placement::none : Placement::sharded;
  }
  // Without a fixed order, stages 0 and 1 add a rank's own gradients first, and send them once a step.
  bool adds_locally() const {
    const bool saves_messages = place_.ranks() > 1 && place_.rounds > 1;
    return !settings_.reproducible && settings_.stage <= 1 && saves_messages;
  }
  // Those sums, which are also where a compressed update finds a rank's gradient.
  Placement local_sums() const {
    return adds_locally() || !signs_.empty() ? Placement::replicated : Placement::none;
  }
  comm::Order order() const { return settings_.reproducible ? comm::Order::by_rank : comm::Order::any; }
  // A lone rank that has nothing to round forms a step's first gradient in the sums themselves.
  bool forms_in_sums() const {
    return place_.ranks() == 1 && precision_ == Precision::fp32 && !offloads_weights();
  }
  // The type in which the backward pass writes the group's gradient.
  Precision gradient_precision(GroupId group) const {
    return layout_.parameters().gradient_type(group) == model::GradientType::fp32 ? Precision::fp32
                                                                                  : precision_;
  }

  // Of masters and moments; and of weights and sums.
  Tier optimizer_tier() const { return settings_.offload.optimizer; }
  Tier weights_tier() const { return settings_.offload.weights; }
  bool offloads_weights() const { return weights_tier() != Tier::device; }
  bool uses(Tier tier) const { return optimizer_tier() == tier || weights_tier() == tier; }
  // Where the update runs: on a GPU's host if the moments have left the GPU, and else on the device.
  Tier update_tier() const {
    return has_host_ && optimizer_tier() != Tier::device ? Tier::host : Tier::device;
  }

  Range range(Placement placement, GroupId group) const;
  Range owned(GroupId group) const { return range(Placement::sharded, group); }
  Index elements(Placement placement) const;

  Index weight_bytes() const {
    return elements(weights_ == Placement::node_shared ? Placement::sharded : weights_) *
           bytes_per_element(precision_);
  }
  Index master_bytes() const { return elements(masters()) * Index{sizeof(float)}; }
  Index moment_bytes() const { return elements(moments_) * moment_count() * Index{sizeof(float)}; }
  Index sum_bytes() const { return elements(sums()) * Index{sizeof(float)}; }
  Index local_sum_bytes() const { return elements(local_sums()) * Index{sizeof(float)}; }
  // The part of the above that is in one tier, without the local sums, and that tier's buffers.
  TierBytes bytes_in(Tier tier) const;
  // Of an OffloadPipeline: the most elements in a piece, and the room for those in one staging buffer.
  Index piece_elements() const { return piece_elements_; }
  Index staging_bytes(Tier tier) const;
  // Of each buffer between the disk and a GPU.
  Index bounce_bytes() const;
  Index disk_bytes_in_update() const;  // read and written

  // What other ranks read.
  comm::MessageMemory message_memory() const;
  WorkspaceBytes workspace(GroupId group) const;
  // Room to gather a group's gradient, for a rank that updates more than its shard.
  Index update_workspace() const;

 private:
  Index largest(Placement placement) const;

  bool has_host_;  // apart from the device
  Settings settings_;
  Layout layout_;
  SignLayout signs_;
  Precision precision_;
  optim::Footprint optimizer_;
  DataParallel place_;
  Placement weights_;
  Placement moments_;
  Index piece_elements_;
  std::vector<Index> inbox_bytes_;  // by group
};

}  // namespace lockstep::zero
