#pragma once

#include <span>
#include <vector>

#include "comm/axes.hpp"
#include "comm/transport.hpp"
#include "ops/kernels.hpp"
#include "zero/block_norms.hpp"
#include "zero/sharded_buffer.hpp"

namespace lockstep::zero {

// In round `number`, each rank r below `active_ranks` computes micro-batch k = number * ranks + r.
struct Round {
  Index number;
  int active_ranks;
  bool last;
};

// The ordered reduction. Each micro-batch's gradient is formed on its own and sent to the owners of its
// shards, and they add in the order of k: the sum is ((g0 + g1) + g2) + ... for any number of ranks. Unless
// the settings give that up, as Sharding::local_sums and Sharding::order say.
//
// All ranks make the same calls in the same order, also in a round that they sit out. Buffers have the sizes
// in Sharding::workspace.
class Gradients {
 public:
  Gradients(const comm::Axes& axes, comm::Transport& transport, comm::Collectives& collectives,
            Storage& storage, const Sharding& sharding, const ops::Kernels& kernels);

  // By ParameterId. A group's entries are for the backward pass to write, from begin to ready.
  std::span<const Tensor> tensors() const { return tensors_; }

  // For the steps from now on: whether a rank only adds up its own gradients, and sends none.
  void keep_local(bool local) { local_ = local; }
  bool stay_local() const { return local_; }

  // Offloaded sums only: fetch comes before ready, and release after finish, which starts to store the sum.
  void fetch_sum(GroupId group, const Round& round, Memory buffer);
  void release_sum(GroupId group) { storage_.wait(groups_[group].moving); }

  void begin(GroupId group, const Round& round, Memory gradient_buffer);
  void ready(GroupId group, const Round& round, Memory message_buffer, Memory inbox_buffer,
             Memory sum_buffer);
  // Waits until the terms are added. That ends the buffers above but the last.
  void finish(GroupId group);
  // After the last round, for a group that both `ends` of a pipeline have: adds each one's sum to the
  // other's.
  void join(GroupId group, comm::Collectives& ends, Memory message_buffer, Memory scratch_buffer);

  // After the last round: this rank's shard of the sum, and the sum's squared norm by ParameterId.
  const ShardedBuffer& sums() const { return sums_; }
  std::span<const double> squared_norms() { return norms_.add_up("the gradient's norm"); }
  // In their place, if gradients stay local. A rank that sat out every round has no sum.
  bool has_own_sum() const { return has_own_sum_; }
  const ShardedBuffer& own_sums() const { return local_sums_; }

 private:
  struct Group {
    Piece gradient;
    Piece sum;                   // where terms are added
    std::vector<Range> tensors;  // in this rank's shard, counted from its beginning
    comm::Request reducing;
    Storage::Request moving;  // between `sum` and its tier
  };

  // The sums in which this round's gradient is formed, if it is their first term and needs no rounding.
  const ShardedBuffer* formed_in(const Round& round) const;
  void add_locally(GroupId group, const Round& round) const;

  const comm::Communicator& ranks_;
  comm::Collectives& collectives_;
  Storage& storage_;
  const Sharding& sharding_;
  const ops::Kernels& kernels_;
  ShardedBuffer sums_;
  ShardedBuffer local_sums_;
  std::vector<Tensor> tensors_;
  std::vector<Group> groups_;
  bool local_ = false;
  bool has_own_sum_ = false;
  BlockNorms norms_;
};

}  // namespace lockstep::zero
