#pragma once

#include "comm/collectives.hpp"
#include "forecast/rates.hpp"
#include "forecast/timeline.hpp"

namespace lockstep::forecast {

// What the collectives of src/comm cost one of a group of ranks, while all other groups do the same.
class Group {
 public:
  // `hosts` says which of the group's ranks are on one node. `rates` must outlive it.
  Group(const Cluster& cluster, const Rates& rates, const comm::Topology& hosts, bool shares_memory);

  // As comm::ExactReduceScatter, in pieces of at most `piece` bytes. NCCL needs equal parts to scatter a sum.
  Transfer exact_reduce_scatter(double bytes, double piece, bool has_equal_parts) const;
  Transfer reduce_scatter(double elements, Precision precision) const;
  Transfer all_gather(double bytes) const;
  // Each reads its part of every member's term, `bytes` in all.
  Transfer read_terms(double bytes) const;
  Transfer allreduce(double elements, Precision precision) const;
  // As comm::SendReceive, for a member that exchanges `bytes` with any of the members, itself included.
  Transfer send_receive(double bytes) const;
  // As comm::AllToAll, likewise.
  Transfer all_to_all(double bytes) const;
  // To one other member.
  Transfer send(double bytes) const;
  // Seconds for all to hear from all.
  double meeting() const;

 private:
  Transfer rings(double bytes) const;
  Transfer halving(double bytes, double piece) const;
  void send_over_network(Transfer& transfer, double bytes, double hops) const;
  void send_within_node(Transfer& transfer, double bytes) const;
  void read_from_neighbours(Transfer& transfer, double bytes) const;

  const Rates& rates_;
  bool on_cpus_;
  double ranks_;
  double nodes_;
  double per_node_;
  bool shares_memory_;
  double imbalance_;
  // Bytes a second, as one rank's share of its node's.
  double memory_bandwidth_;
  double network_bandwidth_;
};

}  // namespace lockstep::forecast
