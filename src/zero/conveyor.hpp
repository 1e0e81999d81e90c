#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <vector>

#include "zero/holding.hpp"

namespace lockstep::zero {

// A holding, and what some work does with it.
struct Cargo {
  enum Use { none = 0, read = 1, written = 2, changed = read | written };

  const Holding& holding;
  Use use;
};

// Takes holdings past work that runs on one side, the device or the host. What lives there is worked on in
// place. The rest passes through a ring of lanes, a piece at a time: half of them are being filled ahead of
// the work, and the others drain behind it.
class Conveyor {
 public:
  static constexpr std::size_t kMostCargo = 4;
  using Pieces = std::array<Piece, kMostCargo>;

  // `storage` and `sharding` must outlive it.
  Conveyor(Storage& storage, const Sharding& sharding, Home side);

  // Calls work(group, range, pieces) for ranges that cover what is `kept` of `groups`, in order. They begin
  // on blocks. There is a piece for each cargo, empty if it is unused. One that is only written must be
  // written whole. All is back in its home on return.
  template <class Work>
  void run(Kept kept, Range groups, std::initializer_list<Cargo> cargo, const Work& work) {
    Trip trip{kept, groups.end, cargo, {groups.begin}};
    while (const Lane* const lane = arrive(trip)) {
      work(lane->group, lane->range, lane->pieces);
      leave(trip);
    }
    storage_.finish();
  }

 private:
  struct Lane {
    Extent buffer;
    GroupId group = 0;
    Range range;
    Pieces pieces;
    Storage::Ticket last_move;
  };
  struct Trip {
    Kept kept;
    GroupId end;
    std::span<const Cargo> cargo;
    struct {
      GroupId group;
      Index piece = 0;
    } next;          // to be loaded
    Range on_board;  // the pieces' numbers, from the one being worked on
  };

  Lane& lane_of(Index number) { return lanes_[number % std::ssize(lanes_)]; }
  // Null at the end.
  const Lane* arrive(Trip& trip);
  void leave(Trip& trip);
  bool load_next(Trip& trip);
  void move(const Trip& trip, Lane& lane, Cargo::Use direction);

  Storage& storage_;
  const Sharding& sharding_;
  Home side_;
  std::vector<Lane> lanes_;
};

}  // namespace lockstep::zero
