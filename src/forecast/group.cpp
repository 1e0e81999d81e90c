#include "forecast/group.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "comm/gpu/communicators.hpp"
#include "comm/protocol/halving.hpp"

namespace lockstep::forecast {
namespace {

constexpr double kSumBytes = sizeof(float);

// Where halves are unequal, some members have two peers. This is the busiest one's bytes over the mean, from
// a sample of the members.
double imbalance_of_halving(Index members) {
  constexpr Index kSample = 64;
  if (std::has_single_bit(static_cast<std::size_t>(members))) return 1;
  Index most = members - 1;
  for (Index member = 0; member < std::min(members, kSample); ++member) {
    const comm::Halving steps(members, member);
    Index parts = 0;
    for (int step = 0; step < steps.count(); ++step)
      parts += steps[step].kept.size() * steps[step].from.size();
    most = std::max(most, parts);
  }
  return 1.0 * most / (members - 1);
}

}  // namespace

Group::Group(const Cluster& cluster, const Rates& rates, const comm::Topology& hosts, bool shares_memory)
    : rates_(rates),
      on_cpus_(cluster.on_cpus()),
      ranks_(hosts.ranks()),
      nodes_(hosts.nodes()),
      per_node_(ranks_ / nodes_),
      shares_memory_(shares_memory && hosts.shares_memory()),
      imbalance_(on_cpus_ ? imbalance_of_halving(hosts.nodes()) : 1),
      memory_bandwidth_(memory_bandwidth_per_rank(rates, cluster)),
      network_bandwidth_(rates.network_bandwidth.value / cluster.ranks_per_node) {}

void Group::send_over_network(Transfer& transfer, double bytes, double hops) const {
  if (nodes_ == 1) return;
  transfer[Channel::network].bytes += bytes;
  transfer[Channel::network].seconds += bytes / network_bandwidth_;
  transfer.latency += hops * rates_.network_latency.value;
}

// Between GPUs a link carries it. Between processors, MPI copies it into a queue and out again.
void Group::send_within_node(Transfer& transfer, double bytes) const {
  if (ranks_ == nodes_) return;
  transfer[Channel::link].bytes += bytes;
  if (on_cpus_) {
    transfer.work += 4 * bytes / memory_bandwidth_ + rates_.link_latency.value;
  } else {
    transfer[Channel::link].seconds += bytes / rates_.link_bandwidth.value;
    transfer.latency += rates_.link_latency.value;
  }
}

// The ranks meet before and after.
void Group::read_from_neighbours(Transfer& transfer, double bytes) const {
  transfer[Channel::link].bytes += bytes;
  transfer.work += bytes / rates_.link_bandwidth.value + 2 * rates_.link_latency.value;
}

// NCCL has a ring for each of a node's ranks, which leaves the node by that rank's card.
Transfer Group::rings(double bytes) const {
  const double sent = bytes * (ranks_ - 1) / ranks_;
  const double leaving = nodes_ > 1 ? sent / per_node_ : 0;
  Transfer transfer{.streams = 1.0 * comm::nccl_communicators(static_cast<Index>(ranks_))};
  send_within_node(transfer, sent - leaving);
  transfer.latency *= nodes_;
  send_over_network(transfer, leaving, nodes_ - 1);
  return transfer;
}

// Recursive halving or doubling among ranks that share no memory, where the longest messages go the furthest.
// A rank that computes takes the next piece only when a kernel ends.
Transfer Group::halving(double bytes, double piece) const {
  double pieces = 0;
  for (Index members = 1; members < ranks_; members *= 2) pieces += std::ceil(bytes / (2 * members) / piece);
  Transfer transfer{.kernels = pieces / comm::kMostOnNetwork};
  send_over_network(transfer, imbalance_ * bytes * (nodes_ - 1) / nodes_, pieces);
  send_within_node(transfer, bytes * (per_node_ - 1) / ranks_);
  return transfer;
}

Transfer Group::exact_reduce_scatter(double bytes, double piece, bool has_equal_parts) const {
  if (ranks_ == 1 || bytes == 0) return {};
  if (!on_cpus_) return has_equal_parts ? rings(bytes) : rings(bytes) += rings(bytes);
  Transfer transfer = halving(bytes, piece);
  transfer[Channel::network].bytes /= imbalance_;  // here the busiest member receives more, but sends no more
  transfer.work += 3 * bytes * (ranks_ - 1) / ranks_ / memory_bandwidth_;
  return transfer;
}

Transfer Group::reduce_scatter(double elements, Precision precision) const {
  const double part = elements * bytes_per_element(precision) / ranks_;
  Transfer transfer{
      .work = ((shares_memory_ ? ranks_ - per_node_ + 1 : ranks_) * part + elements * kSumBytes / ranks_) /
              memory_bandwidth_};
  send_over_network(transfer, part * (ranks_ - per_node_), 1);
  shares_memory_ ? read_from_neighbours(transfer, part * (per_node_ - 1))
                 : send_within_node(transfer, part * (per_node_ - 1));
  if (nodes_ > 1) transfer.latency += transfer.work;  // the adding comes after the messages
  return transfer;
}

Transfer Group::all_gather(double bytes) const {
  if (ranks_ == 1 || bytes == 0) return {};
  if (!on_cpus_) return rings(bytes);
  if (!shares_memory_) return halving(bytes, bytes);
  // A part enters each node once, and is copied by all its ranks.
  const double copied = bytes * (ranks_ - 1) / ranks_;
  Transfer transfer{.work = copied / memory_bandwidth_};
  send_over_network(transfer, bytes * (nodes_ - 1) / ranks_, std::log2(nodes_));
  read_from_neighbours(transfer, copied);
  if (nodes_ > 1) transfer.latency += transfer.work;  // the copies come before and after the messages
  return transfer;
}

Transfer Group::read_terms(double bytes) const {
  Transfer transfer{.work = bytes / ranks_ / memory_bandwidth_};
  if (ranks_ > 1) read_from_neighbours(transfer, bytes * (ranks_ - 1) / ranks_);
  return transfer;
}

Transfer Group::allreduce(double elements, Precision precision) const {
  Transfer transfer;
  if (ranks_ == 1) return transfer;
  const double bytes = elements * bytes_per_element(precision);
  if (!shares_memory_ || nodes_ > 1) return reduce_scatter(elements, precision) += all_gather(bytes);
  read_from_neighbours(transfer, 2 * bytes * (ranks_ - 1) / ranks_);
  return transfer;
}

Transfer Group::send_receive(double bytes) const {
  Transfer transfer;
  send_over_network(transfer, bytes * (nodes_ - 1) / nodes_, 1);
  send_within_node(transfer, bytes * (per_node_ - 1) / ranks_);
  return transfer;
}

Transfer Group::all_to_all(double bytes) const {
  Transfer transfer{.work = 2 * bytes / ranks_ / memory_bandwidth_};
  send_over_network(transfer, bytes * (nodes_ - 1) / nodes_, 1);
  const double within_node = bytes * (per_node_ - 1) / ranks_;
  shares_memory_ ? read_from_neighbours(transfer, within_node) : send_within_node(transfer, within_node);
  return transfer;
}

Transfer Group::send(double bytes) const {
  Transfer transfer;
  if (nodes_ > 1) {
    send_over_network(transfer, bytes, 1);
  } else if (shares_memory_) {
    read_from_neighbours(transfer, bytes);
  } else {
    send_within_node(transfer, bytes);
  }
  return transfer;
}

double Group::meeting() const {
  return std::log2(per_node_) * rates_.link_latency.value + std::log2(nodes_) * rates_.network_latency.value;
}

}  // namespace lockstep::forecast
