#pragma once

#include "core/precision.hpp"
#include "zero/layout.hpp"
#include "zero/settings.hpp"

namespace lockstep::zero {

// This rank's place among the data-parallel ranks, and the rounds of micro-batches in a step.
struct Place {
  int rank;
  int ranks;
  Index rounds;
};

// How much of each group a rank keeps for the whole run.
enum class Kept { nothing, shard, whole };

// The bytes that a group borrows from the step for a while.
struct Loans {
  Index gathered;  // its weights, from prefetch to release
  Index gradient;  // one micro-batch's, until it has been sent
  Index message;   // its rounded copy, which takes over when it is sent; 0 if it needs none
  Index inbox;     // the other ranks' terms of this rank's shard, until they have been added
  Index sum;       // this rank's shard of the gradient, from then until the update
};

// What a rank holds, and when. The ZeRO stages differ only here:
//
//   stage   weights   moments   gradient sums
//     0      whole     whole       shard
//    1, 2    whole     shard       shard
//     3      shard     shard       shard
//
// Sums are sharded in every stage, since only an owner can add a gradient's terms in one order. Beside 16-bit
// weights there are master weights in fp32, which go with the moments.
class Sharding {
 public:
  Sharding(const model::ParameterList& parameters, const Settings& settings, Precision precision,
           Index moments, Place place);

  const Layout& layout() const { return layout_; }
  Precision precision() const { return precision_; }
  Index moment_count() const { return moment_count_; }
  const Place& place() const { return place_; }

  Kept weights() const { return weights_; }
  // A rank updates the weights whose moments it has.
  Kept moments() const { return moments_; }
  Kept masters() const { return precision_ == Precision::fp32 ? Kept::nothing : moments_; }
  // In a step of one round, sums take the place of activations that the backward pass is done with.
  Kept sums() const { return place_.rounds == 1 && !forms_in_sums() ? Kept::nothing : Kept::shard; }
  // A lone rank that has nothing to round forms a step's first gradient in the sums themselves.
  bool forms_in_sums() const { return place_.ranks == 1 && precision_ == Precision::fp32; }
  // The type in which the backward pass writes the group's gradient.
  Precision gradient_precision(GroupId group) const {
    return layout_.parameters().formed(group) == model::Formed::in_parts ? Precision::fp32 : precision_;
  }

  Range range(Kept kept, GroupId group) const;
  Range owned(GroupId group) const { return range(Kept::shard, group); }
  Index elements(Kept kept) const;

  Index weight_bytes() const { return elements(weights_) * bytes_per_element(precision_); }
  Index master_bytes() const { return elements(masters()) * Index{sizeof(float)}; }
  Index moment_bytes() const { return elements(moments_) * moment_count_ * Index{sizeof(float)}; }
  Index sum_bytes() const { return elements(sums()) * Index{sizeof(float)}; }
  Loans loans(GroupId group) const;
  // Room to gather a group's gradient, for a rank that updates more than its shard.
  Index update_loan() const;

 private:
  Layout layout_;
  Precision precision_;
  Index moment_count_;
  Place place_;
  Kept weights_;
  Kept moments_;
};

}  // namespace lockstep::zero
