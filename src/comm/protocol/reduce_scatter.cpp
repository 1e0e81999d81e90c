#include <algorithm>
#include <utility>

#include "comm/protocol/rank_state.hpp"

namespace lockstep::comm {
namespace {

// Cuts an inbox into rows, one after the other.
class Rows {
 public:
  explicit Rows(Memory inbox) : next_(inbox.data) {}

  Tensor take(Index cols, Precision precision = Precision::fp32) {
    return dense_tensor(std::exchange(next_, next_ + cols * bytes_per_element(precision)), precision, 1,
                        cols);
  }

 private:
  std::byte* next_;
};

// The nodes that have terms are the first ones.
int active_nodes(const RankState& me, const ReduceScatter& op) {
  return me.topology.node_of(op.contributors - 1) + 1;
}

// Appends to me.rows this node's terms, each from element `first` on.
void list_local_terms(RankState& me, Index number, const ReduceScatter& op, Index first) {
  for (Index rank = me.neighbours.begin; rank < std::min<Index>(me.neighbours.end, op.contributors); ++rank) {
    const std::byte* const term = rank == me.rank ? op.term.data : me.flags.source(rank, number);
    me.rows.push_back(term + first * bytes_per_element(op.term.precision));
  }
}

void add_local_terms(RankState& me, Index number, const ReduceScatter& op, Index first, bool accumulate,
                     Tensor sum) {
  me.rows.clear();
  list_local_terms(me, number, op, first);
  me.arithmetic.add_terms({op.term.precision, me.rows}, 0, accumulate, vector_of<float>(bytes_of(sum)));
}

void post_term(RankState& me, Index number, const ReduceScatter& op) {
  me.flags.post(number, Phase::term_posted, me.rank < op.contributors ? op.term : ConstTensor{});
}

Task direct(RankState& me, Index number, ReduceScatter op) {
  const Channel terms(me, number, Message::terms);
  const Precision precision = op.term.precision;
  const int ranks = me.topology.ranks();
  Rows inbox(op.inbox);
  for (int from = 0; from < op.contributors; ++from) {
    if (!me.is_neighbour(from)) terms.receive(inbox.take(op.sum.size, precision), from);
  }
  // Each rank begins with another owner, so that none is everybody's first.
  for (int distance = 1; distance < ranks && me.rank < op.contributors; ++distance) {
    const int owner = (me.rank + distance) % ranks;
    if (!me.is_neighbour(owner)) terms.send(op.term.slice_cols(op.parts(owner)), owner);
  }
  post_term(me, number, op);

  while (!me.flags.all_have_reached(number, Phase::term_posted) || !terms.all_received()) co_await kYield;
  me.rows.clear();
  inbox = Rows(op.inbox);
  for (int from = 0; from < op.contributors; ++from) {
    if (from == me.neighbours.begin) list_local_terms(me, number, op, op.parts(me.rank).begin);
    if (!me.is_neighbour(from)) me.rows.push_back(inbox.take(op.sum.size, precision).data);
  }
  me.arithmetic.finish(op, {precision, me.rows}, op.accumulate);
  me.flags.announce(number, Phase::terms_read);
  while (!me.flags.all_have_reached(number, Phase::terms_read) || !terms.all_sent()) co_await kYield;
}

// A node's ranks divide the parts among them, so it receives and sends each element once. A part travels in
// buckets, and the next node works on one while this one works on the next.
Task relay(RankState& me, Index number, ReduceScatter op) {
  const Channel running(me, number, Message::terms);
  const Channel totals(me, number, Message::totals);
  const Topology& topology = me.topology;
  const int last = active_nodes(me, op) - 1;
  const std::span<const int> clients = me.node <= last ? me.clients : std::span<const int>();

  Rows inbox(op.inbox);
  Tensor total = inbox.take(op.sum.size);
  if (me.node != last) totals.receive(total, topology.agent(last, me.rank));
  // What earlier rounds have added comes first in the order, so it goes to the first node.
  if (op.accumulate && me.node > 0) running.send(row_of(op.sum), topology.agent(0, me.rank));
  const auto source_of = [&](int owner) {
    if (me.node > 0) return topology.agent(me.node - 1, owner);
    return op.accumulate ? owner : -1;
  };
  Rows rows = inbox;
  for (const int owner : clients) {
    const Tensor row = rows.take(op.parts(owner).size());
    if (source_of(owner) == me.rank) {
      me.arithmetic.copy(bytes_of(row_of(op.sum)), bytes_of(row));
    } else if (source_of(owner) >= 0) {
      running.receive(row, source_of(owner));
    }
  }
  post_term(me, number, op);

  while (!me.flags.all_have_reached(number, Phase::term_posted)) co_await kYield;
  for (const int owner : clients) {
    const Range part = op.parts(owner);
    const Tensor row = inbox.take(part.size());
    const int source = source_of(owner);
    for (Index index = 0; index < running.buckets_in(part.size()); ++index) {
      while (source >= 0 && source != me.rank && !running.take_bucket()) co_await kYield;
      const Range bucket = running.bucket(part.size(), index);
      add_local_terms(me, number, op, part.begin + bucket.begin, source >= 0, row.slice_cols(bucket));
      if (me.node < last) {
        running.send(row.slice_cols(bucket), topology.agent(me.node + 1, owner));
      } else if (owner != me.rank) {
        totals.send(row.slice_cols(bucket), owner);
      }
    }
    if (me.node == last && owner == me.rank) total = row;
  }
  me.flags.announce(number, Phase::terms_read);

  while (!totals.all_received() || !running.all_sent()) co_await kYield;
  me.rows.assign(1, total.data);
  me.arithmetic.finish(op, {Precision::fp32, me.rows}, /*accumulate=*/false);
  while (!me.flags.all_have_reached(number, Phase::terms_read) || !totals.all_sent()) co_await kYield;
}

Task presum(RankState& me, Index number, ReduceScatter op) {
  const Channel sums(me, number, Message::terms);
  const int nodes = active_nodes(me, op);
  Rows inbox(op.inbox);
  Tensor own;
  for (int node = 0; node < nodes; ++node) {
    const Tensor row = inbox.take(op.sum.size);
    if (node == me.node) own = row;
    if (node != me.node) sums.receive(row, me.topology.agent(node, me.rank));
  }
  post_term(me, number, op);

  while (!me.flags.all_have_reached(number, Phase::term_posted)) co_await kYield;
  for (std::size_t i = 0; i < me.clients.size() && me.node < nodes; ++i) {
    const int owner = me.clients[(i + me.node + 1) % me.clients.size()];
    const Range part = op.parts(owner);
    const Tensor row = owner == me.rank ? own : inbox.take(part.size());
    add_local_terms(me, number, op, part.begin, /*accumulate=*/false, row);
    if (owner != me.rank) sums.send(row, owner);
  }
  me.flags.announce(number, Phase::terms_read);

  while (!sums.all_received()) co_await kYield;
  me.rows.clear();
  inbox = Rows(op.inbox);
  for (int node = 0; node < nodes; ++node) me.rows.push_back(inbox.take(op.sum.size).data);
  me.arithmetic.finish(op, {Precision::fp32, me.rows}, op.accumulate);
  while (!me.flags.all_have_reached(number, Phase::terms_read) || !sums.all_sent()) co_await kYield;
}

}  // namespace

Route route_for(const Topology& topology, Order order) {
  if (topology.nodes() == 1 || !topology.shares_memory()) return Route::direct;
  return order == Order::by_rank ? Route::relay : Route::presum;
}

Task run(RankState& me, Index number, ReduceScatter operands) {
  const Route route = route_for(me.topology, operands.order);
  const auto follow = route == Route::direct ? direct : route == Route::relay ? relay : presum;
  return follow(me, number, std::move(operands));
}

Index inbox_bytes(const Topology& topology, int rank, const Partition& parts, Precision precision,
                  Order order) {
  const Route route = route_for(topology, order);
  const Index mine = parts(rank).size();
  if (route == Route::direct) return (topology.nodes() - 1) * mine * bytes_per_element(precision);
  Index elements = route == Route::relay ? mine : (topology.nodes() - 1) * mine;
  for (const int owner : topology.clients(rank)) elements += parts(owner).size();
  return elements * Index{sizeof(float)};
}

}  // namespace lockstep::comm
