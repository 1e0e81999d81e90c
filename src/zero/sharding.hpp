#pragma once

#include "comm/mesh.hpp"
#include "core/precision.hpp"
#include "optim/settings.hpp"
#include "zero/layout.hpp"
#include "zero/settings.hpp"
#include "zero/sign_layout.hpp"

namespace lockstep::zero {

// This rank's place among the data-parallel ranks, and the rounds of micro-batches in a step.
struct Place : comm::Line {
  Index rounds;
  bool beside_others = false;  // a node may also have ranks with other parts of the model
};

// How much of each group a rank keeps for the whole run.
enum class Kept {
  nothing,
  shard,
  whole,
  in_common,  // a shard, which lies beside the others in the node's memory, where all ranks read the whole
};

// The bytes that a group borrows from the step for a while.
struct Loans {
  Index gathered;     // its weights, from prefetch to release
  Index gradient;     // one micro-batch's, until it has been sent
  Index message;      // its rounded copy, which takes over when it is sent; 0 if it needs none
  Index inbox;        // terms and sums from other nodes, until they have been added
  Index sum;          // this rank's shard of the gradient, from when it is sent until the update
  Index fetched_sum;  // in its place if sums are offloaded: from being fetched until it is stored again
};

// The bytes that a rank keeps in one home.
struct Offloaded {
  Index weights;
  Index masters;
  Index moments;
  Index gradient_sums;
  Index buffers;  // through which the other homes' pass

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
// Offload gives masters and moments another home, and at stage 3 weights and sums too.
class Sharding {
 public:
  Sharding(const model::ParameterList& parameters, const Settings& settings, Precision precision,
           optim::Footprint optimizer, Place place);

  const Layout& layout() const { return layout_; }
  const SignLayout& signs() const { return signs_; }
  const Settings& settings() const { return settings_; }
  Precision precision() const { return precision_; }
  Index moment_count() const { return optimizer_.moments; }
  bool measures_updates() const { return optimizer_.measures; }
  const Place& place() const { return place_; }

  Kept weights() const { return weights_; }
  // A rank updates the weights whose moments it has.
  Kept moments() const { return moments_; }
  // In fp32 the weights are their own masters, unless they stay on a GPU while its host updates them.
  Kept masters() const {
    const bool stay_behind = update_side() == Home::host && weights_home() == Home::device;
    return precision_ != Precision::fp32 || stay_behind ? moments_ : Kept::nothing;
  }
  // Sums that are formed once a step take the place of activations that the backward pass is done with.
  Kept sums() const {
    const bool once = place_.rounds == 1 || adds_locally();
    return once && !forms_in_sums() && !offloads_weights() ? Kept::nothing : Kept::shard;
  }
  // Without a fixed order, stages 0 and 1 add a rank's own gradients first, and send them once a step.
  bool adds_locally() const {
    const bool saves_messages = place_.ranks() > 1 && place_.rounds > 1;
    return !settings_.reproducible && settings_.stage <= 1 && saves_messages;
  }
  // Those sums, which are also where a compressed update finds a rank's gradient.
  Kept local_sums() const { return adds_locally() || !signs_.empty() ? Kept::whole : Kept::nothing; }
  comm::Order order() const { return settings_.reproducible ? comm::Order::by_rank : comm::Order::any; }
  // A lone rank that has nothing to round forms a step's first gradient in the sums themselves.
  bool forms_in_sums() const {
    return place_.ranks() == 1 && precision_ == Precision::fp32 && !offloads_weights();
  }
  // The type in which the backward pass writes the group's gradient.
  Precision gradient_precision(GroupId group) const {
    return layout_.parameters().formed(group) == model::Formed::in_parts ? Precision::fp32 : precision_;
  }

  // Of masters and moments; and of weights and sums.
  Home optimizer_home() const { return settings_.offload.optimizer; }
  Home weights_home() const { return settings_.offload.weights; }
  bool offloads_weights() const { return weights_home() != Home::device; }
  bool uses(Home home) const { return optimizer_home() == home || weights_home() == home; }
  // Where the update runs: on a GPU's host if the moments have left the GPU, and else on the device.
  Home update_side() const {
    return has_host_ && optimizer_home() != Home::device ? Home::host : Home::device;
  }

  Range range(Kept kept, GroupId group) const;
  Range owned(GroupId group) const { return range(Kept::shard, group); }
  Index elements(Kept kept) const;

  Index weight_bytes() const {
    return elements(weights_ == Kept::in_common ? Kept::shard : weights_) * bytes_per_element(precision_);
  }
  Index master_bytes() const { return elements(masters()) * Index{sizeof(float)}; }
  Index moment_bytes() const { return elements(moments_) * moment_count() * Index{sizeof(float)}; }
  Index sum_bytes() const { return elements(sums()) * Index{sizeof(float)}; }
  Index local_sum_bytes() const { return elements(local_sums()) * Index{sizeof(float)}; }
  // The part of the above that is in one home, without the local sums, and that home's buffers.
  Offloaded kept_in(Home home) const;
  // Of a Conveyor: the most elements in a piece, and the room for those in one lane.
  Index piece_elements() const { return piece_elements_; }
  Index lane_bytes(Home side) const;
  // Of each buffer between the disk and a GPU.
  Index staging_bytes() const;
  Index disk_bytes_in_update() const;  // read and written

  // What other ranks read.
  comm::MessageMemory message_memory() const;
  Loans loans(GroupId group) const;
  // Room to gather a group's gradient, for a rank that updates more than its shard.
  Index update_loan() const;

 private:
  Index largest(Kept kept) const;

  bool has_host_;  // apart from the device
  Settings settings_;
  Layout layout_;
  SignLayout signs_;
  Precision precision_;
  optim::Footprint optimizer_;
  Place place_;
  Kept weights_;
  Kept moments_;
  Index piece_elements_;
  std::vector<Index> inbox_bytes_;  // by group
};

}  // namespace lockstep::zero
