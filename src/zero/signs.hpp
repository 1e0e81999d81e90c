#pragma once

#include <span>
#include <vector>

#include "comm/transport.hpp"
#include "zero/gradients.hpp"

namespace lockstep::zero {

// What this rank's signs have left out of one tensor so far.
struct Errors {
  Vector<float> worker;  // of its own proposals, for the whole tensor
  Range served;          // the elements that it averages for all
  Vector<float> server;  // of those averages
};

// What travels in place of gradients in a compressed update: each rank's signs go to the ranks that average
// them, and the averages' signs go to all. Collective, but for `of` and `errors`.
class Signs {
 public:
  // The arguments must outlive it.
  Signs(const comm::Communicator& ranks, comm::Transport& transport, comm::Collectives& collectives,
        const Sharding& sharding, const ops::Kernels& kernels);

  // By ParameterId: the squared norms of the ranks' own gradients, added up. That is the squared norm of
  // their sum as far as they are unrelated, and it is finite only if all of them are.
  std::span<const double> squared_norms(const Gradients& gradients);

  // This rank's proposal before `average`, and the same on all ranks after it.
  Vector<ops::SignPacket> of(ParameterId id) const { return signs_.slice(layout_.packets_of(id)); }
  void average();

  Errors errors(ParameterId id) const;

 private:
  Range served_packets(ParameterId id) const;
  void exchange_proposals();

  comm::Communicator ranks_;
  comm::Collectives& collectives_;
  const Sharding& sharding_;
  const SignLayout& layout_;
  const ops::Kernels& kernels_;
  Range share_;
  Vector<ops::SignPacket> signs_;
  ops::Allocation worker_errors_, server_errors_;
  ops::Allocation inbox_;  // [ranks, share]
  std::vector<ops::SignPacket> sent_, received_;
  comm::Pending pending_;

  ops::Allocation block_squares_;
  std::vector<float> host_squares_;
  std::vector<double> squared_norms_;
  std::vector<double> all_norms_;  // [ranks, parameters]
};

}  // namespace lockstep::zero
