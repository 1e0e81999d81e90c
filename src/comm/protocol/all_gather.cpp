#include <bit>

#include "comm/protocol/rank_state.hpp"

namespace lockstep::comm {
namespace {

void copy_unless_there(const RankState& me, const std::byte* from, Tensor to) {
  const Memory bytes = bytes_of(to);
  if (from != bytes.data && !bytes.empty()) me.arithmetic.copy({from, bytes.size}, bytes);
}

}  // namespace

// A part crosses the network once for each node, to its agent there, whose neighbours read it in place.
// NOLINTNEXTLINE(performance-unnecessary-value-param)
Task run(RankState& me, Index number, AllGather operands) {
  const auto& [mine, whole, parts] = operands;
  const Topology& topology = me.topology;
  const Channel channel(me, number, Message::parts);
  for (const int owner : me.clients) {
    if (owner != me.rank) channel.receive(whole.slice_cols(parts(owner)), owner);
  }
  for (int distance = 1; distance < topology.nodes(); ++distance)
    channel.send(mine, topology.agent((me.node + distance) % topology.nodes(), me.rank));
  me.flags.post(number, Phase::part_posted, mine, whole);

  copy_unless_there(me, mine.data, whole.slice_cols(parts(me.rank)));
  // Each rank begins with another neighbour, so that none is everybody's first.
  for (Index distance = 1; distance < me.neighbours.size(); ++distance) {
    const Index peer =
        me.neighbours.begin + (me.rank - me.neighbours.begin + distance) % me.neighbours.size();
    while (!me.flags.has_reached(peer, number, Phase::part_posted)) co_await kYield;
    copy_unless_there(me, me.flags.source(peer, number), whole.slice_cols(parts(static_cast<int>(peer))));
  }

  while (!channel.all_received()) co_await kYield;
  me.flags.announce(number, Phase::parts_landed);
  for (int owner = 0; owner < topology.ranks() && me.neighbours.size() > 1; ++owner) {
    const int agent = topology.agent(me.node, owner);
    if (me.is_neighbour(owner) || agent == me.rank) continue;
    while (!me.flags.has_reached(agent, number, Phase::parts_landed)) co_await kYield;
    const Range part = parts(owner);
    copy_unless_there(me, me.flags.whole(agent, number) + part.begin * bytes_per_element(whole.precision),
                      whole.slice_cols(part));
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

}  // namespace lockstep::comm
