#pragma once

#include <span>
#include <vector>

#include "zero/piece.hpp"

namespace lockstep::zero {

// The weights that units compute with. All ranks make the same calls in the same order.
class Weights {
 public:
  Weights(const comm::Communicator& ranks, const Sharding& sharding);

  // By ParameterId. A group's entries are valid from acquire to release.
  std::span<const Tensor> tensors() const { return tensors_; }

  // `loan` has Loans::gathered bytes.
  void prefetch(GroupId group, Memory loan);
  void acquire(GroupId group);
  void release(GroupId group);

  Piece kept(GroupId group) const { return kept_.of(group); }
  // For weights without a State: after each rank has written its shards, fills in what the others keep of
  // them.
  void share_owned_parts();

 private:
  const comm::Communicator& ranks_;
  const Sharding& sharding_;
  Holding kept_;
  std::vector<Tensor> tensors_;
  std::vector<comm::Pending> arriving_;  // by group
};

}  // namespace lockstep::zero
