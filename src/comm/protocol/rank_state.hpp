#pragma once

#include <algorithm>
#include <bitset>
#include <memory>
#include <vector>

#include "comm/collectives.hpp"
#include "comm/protocol/arithmetic.hpp"
#include "comm/protocol/network.hpp"
#include "comm/protocol/shared_flags.hpp"
#include "comm/protocol/task.hpp"

namespace lockstep::comm {

// The kinds of messages in one collective. Each has a channel of its own.
enum class Message { terms, parts, count };

// One rank of a group, and its routes to the others: shared flags on its node, and the network beyond.
struct RankState {
  Topology topology;
  int rank;
  SharedFlags flags;
  std::unique_ptr<Network> network;
  const Arithmetic& arithmetic;
  Buckets buckets;

  int node = topology.node_of(rank);
  Range neighbours = topology.members(node);  // with this rank
  std::vector<const std::byte*> rows;         // room for a sum's terms; any task may overwrite it
  std::bitset<kMostInFlight> readable;        // the gathers whose parts are all here

  bool is_neighbour(int other) const { return neighbours.begin <= other && other < neighbours.end; }
};

// One kind of one collective, in buckets.
class Channel {
 public:
  Channel(const RankState& me, Index number, Message kind)
      : network_(*me.network),
        channel_(static_cast<int>(number % kMostInFlight * kKinds + static_cast<Index>(kind))),
        bucket_(std::min(kind == Message::parts ? me.buckets.gather : me.buckets.reduce,
                         Network::kLongestMessage / Index{sizeof(float)})) {}

  void send(ConstTensor row, int to) const {
    for (Index number = 0; number < buckets_in(row.cols); ++number)
      network_.send(bytes_of(row.slice_cols(bucket(row.cols, number))), to, channel_);
  }
  void receive(Tensor row, int from) const {
    for (Index number = 0; number < buckets_in(row.cols); ++number)
      network_.receive(bytes_of(row.slice_cols(bucket(row.cols, number))), from, channel_);
  }

  bool all_received() const { return network_.all_received(channel_); }
  bool all_sent() const { return network_.all_sent(channel_); }

 private:
  Index buckets_in(Index elements) const { return ceil_div(elements, bucket_); }
  Range bucket(Index elements, Index number) const { return piece_of(elements, bucket_, number); }

  static constexpr Index kKinds = static_cast<Index>(Message::count);
  static_assert(kMostInFlight * kKinds <= Network::kChannels);

  Network& network_;
  int channel_;
  Index bucket_;
};

// This rank's part in the group's collective number `number`. Operands are copied, since a task outlives its
// caller's.
Task run(RankState& me, Index number, ReadTerms operands);
Task run(RankState& me, Index number, ExactReduceScatter operands);
Task run(RankState& me, Index number, ReduceScatter operands);
Task run(RankState& me, Index number, AllGather operands);
Task run(RankState& me, Index number, Allreduce operands);
Task run(RankState& me, Index number, Broadcast operands);
Task run(RankState& me, Index number, SendReceive operands);

}  // namespace lockstep::comm
