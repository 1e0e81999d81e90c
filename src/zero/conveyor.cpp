#include "zero/conveyor.hpp"

namespace lockstep::zero {

Conveyor::Conveyor(Storage& storage, const Sharding& sharding, Home side)
    : storage_(storage), sharding_(sharding), side_(side), lanes_(sharding.settings().offload.buffers) {
  for (Lane& lane : lanes_) lane.buffer = storage.allocate("zero::lane", side, sharding.lane_bytes(side));
}

const Conveyor::Lane* Conveyor::arrive(Trip& trip) {
  while (trip.on_board.size() <= std::ssize(lanes_) / 2 && load_next(trip)) continue;
  if (trip.on_board.empty()) return nullptr;
  const Lane& lane = lane_of(trip.on_board.begin);
  storage_.wait(lane.last_move);
  return &lane;
}

void Conveyor::leave(Trip& trip) { move(trip, lane_of(trip.on_board.begin++), Cargo::written); }

bool Conveyor::load_next(Trip& trip) {
  auto& [group, piece] = trip.next;
  const Index length = sharding_.piece_elements();
  while (group < trip.end && piece * length >= sharding_.range(trip.kept, group).size())
    trip.next = {group + 1};
  if (group == trip.end) return false;

  Lane& lane = lane_of(trip.on_board.end++);
  storage_.wait(lane.last_move);
  const Range kept = sharding_.range(trip.kept, group);
  const Range part = piece_of(kept.size(), length, piece++);
  lane.group = group;
  lane.range = {kept.begin + part.begin, kept.begin + part.end};
  std::byte* unused = lane.buffer.memory().data;
  for (std::size_t i = 0; i < trip.cargo.size(); ++i) {
    const Holding& holding = trip.cargo[i].holding;
    if (trip.cargo[i].use == Cargo::none) {
      lane.pieces[i] = {};
    } else if (holding.home(group) == side_) {
      lane.pieces[i] = holding.of(group);
    } else {
      lane.pieces[i] = {unused, lane.range, holding.precision(), part.size()};
      unused += holding.copies() * lane.pieces[i].all().size;
    }
  }
  move(trip, lane, Cargo::read);
  return true;
}

void Conveyor::move(const Trip& trip, Lane& lane, Cargo::Use direction) {
  for (std::size_t i = 0; i < trip.cargo.size(); ++i) {
    const Holding& holding = trip.cargo[i].holding;
    if ((trip.cargo[i].use & direction) == 0 || holding.home(lane.group) == side_) continue;
    for (Index copy = 0; copy < holding.copies(); ++copy) {
      const Memory memory = lane.pieces[i].copy(copy).all();
      const Extent here{side_, {0, memory.size}, memory.data};
      const Extent home = holding.at(lane.group, lane.range, copy);
      lane.last_move = direction == Cargo::read ? storage_.start(home, here) : storage_.start(here, home);
    }
  }
}

}  // namespace lockstep::zero
