#include "zero/muon.hpp"

#include <algorithm>
#include <functional>
#include <ranges>

namespace lockstep::zero {

Muon::Peers::Peers(const comm::Communicator& along, comm::Transport& transport)
    : ranks(along),
      collectives(along.size() > 1 ? &transport.collectives(along, {}, /*apart=*/true) : nullptr) {}

void Muon::Hop::add(Parts& parts, int peer, Tensor values) {
  if (values.cols > 0) parts.push_back({peer, values});
}

void Muon::Hop::sort() {
  const auto by_distance = [&](Parts& parts, int direction) {
    std::ranges::stable_sort(
        parts, {}, [&](const auto& part) { return (direction * (part.peer - rank_) + ranks_) % ranks_; });
  };
  returned_ = receives_;
  returning_ = sends_;
  for (Parts* const out : {&sends_, &returned_}) by_distance(*out, 1);
  for (Parts* const in : {&receives_, &returning_}) by_distance(*in, -1);
}

// What a rank sends to itself comes first.
void Muon::Hop::exchange(const Parts& out, const Parts& in) const {
  std::size_t own = 0;
  for (; own < out.size() && out[own].peer == rank_; ++own)
    ops::copy(comm::bytes_of(out[own].values), comm::bytes_of(in[own].values));
  if (peers_ == nullptr) return;
  peers_->wait(peers_->start(comm::SendReceive{std::span(out).subspan(own), std::span(in).subspan(own)}),
               "Muon's matrices");
}

Muon::Muon(const MuonPlan& plan, const comm::Axes& axes, comm::Transport& transport, State& state,
           Memory workspace)
    : plan_(plan),
      state_(state),
      buffers_(plan.buffers(workspace)),
      origins_(state.trained().size()),
      data_(axes.data(), transport),
      expert_data_(axes.expert_data(), transport),
      tensor_(axes.tensor(), transport) {
  for (const auto& [groups, is_expert_parallel, turns] : plan.batches()) {
    for (Index used = 0; const GroupId group : groups) {
      origins_[group] = used - plan.shard(group).begin;
      used += plan.shard(group).size();
    }
    std::vector<Turn>& routes = turns_.emplace_back();
    for (const MuonPlan::Turn& turn : turns)
      routes.push_back(route(turn, is_expert_parallel ? expert_data_ : data_));
  }
}

// Reordering the rows or the columns of a matrix only reorders its direction's. So the tensor ranks' parts
// follow each other, wherever they came from.
Muon::Turn Muon::route(const MuonPlan::Turn& turn, const Peers& data) const {
  const Index count = std::ssize(turn.maps);
  Turn mine{Hop(data)};
  std::vector<MuonPlan::Map> theirs = turn.maps;  // [tensor ranks, maps]
  if (turn.tensor_ranks > 1) {
    mine.tensor.emplace(tensor_);
    theirs.resize(turn.tensor_ranks * count);
    tensor_.ranks.all_gather(std::span(turn.maps), std::span(theirs), "the others' parts of the matrices");
  }
  Range collected;
  for (Index number = 0; number < count; ++number) {
    const MuonPlan::Map& map = turn.maps[number];
    const MuonPlan::Place owner = turn.owner(number);
    mine.data.send(owner.data, in_shards(map.group, clamp(map.in_group(), plan_.shard(map.group))));
    if (owner.data != data.ranks.rank()) continue;

    const optim::NewtonSchulz iteration = plan_.iteration(map, buffers_.iteration);
    collected = shift({0, map.in_group().size()}, collected.end);
    const Tensor own_part = mine.tensor ? buffers_.parts.slice_cols(collected) : iteration.spare_row();
    collect_shards(map, own_part, mine.data);
    if (mine.tensor) mine.tensor->send(owner.tensor, own_part);
    if (mine.tensor && owner.tensor != tensor_.ranks.rank()) continue;

    mine.iteration = iteration;
    Range arrived;
    for (int rank = 0; rank < turn.tensor_ranks; ++rank) {
      const MuonPlan::Map& part = theirs[rank * count + number];
      arrived = shift({0, part.in_group().size()}, arrived.end);
      const Tensor row = iteration.spare_row().slice_cols(arrived);
      if (mine.tensor) mine.tensor->receive(rank, row);
      const Tensor whole = iteration.matrix();
      mine.parts.push_back({dense_tensor(row.data, row.precision, part.held_rows, part.held_cols),
                            part.held_cols < map.cols
                                ? whole.slice_cols({arrived.begin / map.rows, arrived.end / map.rows})
                                : whole.slice_rows({arrived.begin / map.cols, arrived.end / map.cols})});
    }
  }
  mine.data.sort();
  if (mine.tensor) mine.tensor->sort();
  return mine;
}

void Muon::collect_shards(const MuonPlan::Map& map, Tensor part, Hop& hop) const {
  const Layout& layout = plan_.sharding().layout();
  const ShardMesh& mesh = plan_.sharding().mesh();
  const Range wanted = map.in_group();
  int shard = *std::ranges::partition_point(std::views::iota(0, mesh.owners()), [&](int number) {
    return layout.shard(map.group, number).end <= wanted.begin;
  });
  for (; layout.shard_start(map.group, shard) < wanted.end; ++shard) {
    hop.receive(mesh.owner_of(shard) / plan_.sharding().expert_ranks(map.group),
                part.slice_cols(shift(clamp(layout.shard(map.group, shard), wanted), -wanted.begin)));
  }
}

void Muon::take_turn(const Turn& turn) const {
  const ops::Kernels& kernels = state_.kernels();
  turn.data.forward();
  if (turn.tensor) turn.tensor->forward();
  for (const Part& part : turn.parts) kernels.convert(part.dense, part.in_matrix);
  if (turn.iteration) turn.iteration->run(kernels);
  for (const Part& part : turn.parts) kernels.convert(part.in_matrix, part.dense);
  if (turn.tensor) turn.tensor->back();
  turn.data.back();
}

void Muon::run(const optim::Update& update, const ShardedBuffer& sums) {
  const auto advance = [&](GroupId group, Range range, Vector<float> sum, Vector<float> momentum) {
    update.advance_momentum(state_.kernels(), sum, momentum, in_shards(group, range));
  };
  const auto replace = [&](GroupId group, Range range, Vector<float> sum, Vector<float> /*momentum*/) {
    state_.kernels().convert(in_shards(group, range), row_of(sum));
  };
  for (std::size_t batch = 0; batch < turns_.size(); ++batch) {
    const std::vector<GroupId>& groups = plan_.batches()[batch].groups;
    for (const GroupId group : groups)
      state_.for_each_momentum({group, group + 1}, {&sums, Operand::read}, Operand::changed,
                               std::cref(advance));
    for (const Turn& turn : turns_[batch]) take_turn(turn);
    for (const GroupId group : groups)
      state_.for_each_momentum({group, group + 1}, {&sums, Operand::changed}, Operand::none,
                               std::cref(replace));
  }
}

}  // namespace lockstep::zero
