#pragma once

#include <optional>
#include <vector>

#include "zero/muon_plan.hpp"
#include "zero/state.hpp"

namespace lockstep::zero {

// Replaces the gradient sums of Muon's tensors with their directions, which the update then follows as SGD
// would. Each rank advances the momentum of its own shards. A matrix reaches its owner in two hops, and its
// direction comes back the same way:
//
//   the data ranks' shards  ->  a part on each tensor rank, at the owner's data rank  ->  the owner
class Muon {
 public:
  // Collective. The arguments must outlive it. `workspace` has MuonPlan::workspace_bytes, during `run`.
  Muon(const MuonPlan& plan, const comm::Axes& axes, comm::Transport& transport, State& state,
       Memory workspace);

  // Collective.
  void run(const optim::Update& update, const ShardedBuffer& sums);

 private:
  struct Peers {
    Peers(const comm::Communicator& along, comm::Transport& transport);

    const comm::Communicator& ranks;
    comm::Collectives* collectives;  // null for a lone rank
  };
  // This rank's messages along one axis, on the way to the owners.
  class Hop {
   public:
    explicit Hop(const Peers& peers)
        : peers_(peers.collectives), rank_(peers.ranks.rank()), ranks_(peers.ranks.size()) {}

    void send(int to, Tensor values) { add(sends_, to, values); }
    void receive(int from, Tensor values) { add(receives_, from, values); }
    // After the last of those.
    void sort();

    void forward() const { exchange(sends_, receives_); }
    void back() const { exchange(returned_, returning_); }

   private:
    using Parts = std::vector<comm::SendReceive::Part>;

    static void add(Parts& parts, int peer, Tensor values);
    void exchange(const Parts& out, const Parts& in) const;

    comm::Collectives* peers_;
    int rank_, ranks_;
    Parts sends_, receives_;
    Parts returned_, returning_;  // the receives and the sends, in the order for the way back
  };
  // One tensor rank's part of a matrix: as it arrives, and in its place.
  struct Part {
    Tensor dense, in_matrix;
  };
  struct Turn {
    Hop data;
    std::optional<Hop> tensor;
    std::optional<optim::NewtonSchulz> iteration;  // if this rank owns a matrix
    std::vector<Part> parts;
  };

  Turn route(const MuonPlan::Turn& turn, const Peers& data) const;
  void collect_shards(const MuonPlan::Map& map, Tensor part, Hop& hop) const;
  void take_turn(const Turn& turn) const;
  // Where that range of this rank's shard of a group is, while its batch runs.
  Tensor in_shards(GroupId group, Range range) const {
    return buffers_.shards.slice_cols(shift(range, origins_[group]));
  }

  const MuonPlan& plan_;
  State& state_;
  MuonPlan::Buffers buffers_;
  std::vector<Index> origins_;  // by group
  Peers data_, expert_data_, tensor_;
  std::vector<std::vector<Turn>> turns_;  // by batch
};

}  // namespace lockstep::zero
