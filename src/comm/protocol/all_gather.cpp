#include <bit>

#include "comm/protocol/halving.hpp"
#include "comm/protocol/rank_state.hpp"

namespace lockstep::comm {
namespace {

void copy_unless_there(const RankState& me, const std::byte* from, Tensor to) {
  const Memory bytes = bytes_of(to);
  if (from != bytes.data && !bytes.empty()) me.arithmetic.copy({from, bytes.size}, bytes);
}

}  // namespace

// The ranks of a node read each other's parts in place. Its first rank then doubles what it has with those of
// the other nodes, step by step, and its neighbours read that too.
// NOLINTNEXTLINE(performance-unnecessary-value-param)
Task run(RankState& me, Index number, AllGather operands) {
  const auto& [mine, whole, parts] = operands;
  const Topology& topology = me.topology;
  const Channel channel(me, number, Message::parts);
  me.flags.post(number, Phase::part_posted, mine, whole);

  copy_unless_there(me, mine.data, whole.slice_cols(parts(me.rank)));
  // Each rank begins with another neighbour, so that none is everybody's first.
  for (Index distance = 1; distance < me.neighbours.size(); ++distance) {
    const Index peer =
        me.neighbours.begin + (me.rank - me.neighbours.begin + distance) % me.neighbours.size();
    while (!me.flags.has_reached(peer, number, Phase::part_posted)) co_await kYield;
    copy_unless_there(me, me.flags.source(peer, number), whole.slice_cols(parts(static_cast<int>(peer))));
  }

  const Halving steps(topology.nodes(), me.node);
  const auto first_of = [&](Index node) {
    return static_cast<int>(me.topology.members(static_cast<int>(node)).begin);
  };
  const auto of_nodes = [&](Range nodes) {
    return parts_of(operands.parts,
                    {first_of(nodes.begin), me.topology.members(static_cast<int>(nodes.end) - 1).end});
  };
  const int first = first_of(me.node);
  for (int step = steps.count() - 1; step >= 0; --step) {
    const Range missing = of_nodes(steps[step].given);
    if (me.rank == first) {
      channel.receive(whole.slice_cols(missing), first_of(steps[step].to));
      for (Index node = steps[step].from.begin; node < steps[step].from.end; ++node)
        channel.send(whole.slice_cols(of_nodes(steps[step].kept)), first_of(node));
      while (!channel.all_received()) co_await kYield;
      if (step == 0) me.flags.announce(number, Phase::parts_landed);
    } else {
      while (!me.flags.has_reached(first, number, Phase::parts_landed)) co_await kYield;
      copy_unless_there(me,
                        me.flags.whole(first, number) + missing.begin * bytes_per_element(whole.precision),
                        whole.slice_cols(missing));
    }
  }
  me.readable[number % kMostInFlight] = true;
  me.flags.announce(number, Phase::parts_read);
  while (!me.flags.all_have_reached(number, Phase::parts_read) || !channel.all_sent()) co_await kYield;
}

// Down a binomial tree of nodes, and then from each node's agent to its neighbours.
Task run(RankState& me, Index number, Broadcast operands) {
  const auto& [values, root] = operands;
  const Topology& topology = me.topology;
  const Channel channel(me, number, Message::parts);
  const int agent = topology.agent(me.node, root);
  if (agent == me.rank) {
    const unsigned nodes = topology.nodes();
    const unsigned top = topology.node_of(root);
    const unsigned place = (me.node + nodes - top) % nodes;
    const auto agent_at = [&](unsigned other) {
      return topology.agent(static_cast<int>((top + other) % nodes), operands.root);
    };
    if (place > 0) channel.receive(values, agent_at(place - std::bit_floor(place)));
    while (!channel.all_received()) co_await kYield;
    for (unsigned step = std::bit_ceil(place + 1); place + step < nodes; step *= 2)
      channel.send(values, agent_at(place + step));
    me.flags.post(number, Phase::part_posted, values);
  } else {
    while (!me.flags.has_reached(agent, number, Phase::part_posted)) co_await kYield;
    copy_unless_there(me, me.flags.source(agent, number), values);
  }
  me.flags.announce(number, Phase::parts_read);
  while (!me.flags.all_have_reached(number, Phase::parts_read) || !channel.all_sent()) co_await kYield;
}

Task run(RankState& me, Index number, SendReceive operands) {
  const Channel channel(me, number, Message::parts);
  me.flags.post(number, Phase::part_posted, operands.source);
  for (const SendReceive::Part& part : operands.receives) {
    if (!me.is_neighbour(part.peer)) channel.receive(part.values, part.peer);
  }
  for (const SendReceive::Part& part : operands.sends) {
    if (!me.is_neighbour(part.peer)) channel.send(part.values, part.peer);
  }
  for (const auto& [peer, values, first] : operands.receives) {
    if (!me.is_neighbour(peer)) continue;
    while (!me.flags.has_reached(peer, number, Phase::part_posted)) co_await kYield;
    copy_unless_there(me, me.flags.source(peer, number) + first * bytes_per_element(values.precision),
                      values);
  }
  me.flags.announce(number, Phase::parts_read);
  while (!me.flags.all_have_reached(number, Phase::parts_read) || !channel.all_received() ||
         !channel.all_sent())
    co_await kYield;
}

}  // namespace lockstep::comm
