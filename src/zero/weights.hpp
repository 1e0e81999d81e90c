#pragma once

#include <span>
#include <vector>

#include "comm/transport.hpp"
#include "zero/piece.hpp"

namespace lockstep::zero {

// The weights that units compute with. All ranks make the same calls in the same order.
class Weights {
 public:
  Weights(comm::Transport& transport, comm::Collectives& collectives, const Sharding& sharding);

  // By ParameterId. A group's entries are valid from acquire to release.
  std::span<const Tensor> tensors() const { return tensors_; }

  // `loan` has Loans::gathered bytes.
  void prefetch(GroupId group, Memory loan);
  void acquire(GroupId group);
  void release(GroupId group);

  Piece kept(GroupId group) const { return kept_.of(group); }
  // After each rank has written its shard. The next acquire waits for the others'.
  void share(GroupId group);

 private:
  comm::Collectives& collectives_;
  const Sharding& sharding_;
  Holding kept_;
  std::vector<Tensor> tensors_;
  std::vector<comm::Ticket> arriving_;  // by group
};

}  // namespace lockstep::zero
