#pragma once

#include <Kokkos_Core.hpp>
#include <cfloat>
#include <cmath>
#include <type_traits>

#include "ops/device.hpp"
#include "ops/kernels.hpp"
#include "portable/pack.hpp"
#include "portable/runtime.hpp"

// The part of Kokkos that the kernels use, which versions 3.4 to 5 share.
namespace lockstep::portable {

using Exec = Kokkos::DefaultExecutionSpace;
using Team = Kokkos::TeamPolicy<Exec>::member_type;

constexpr bool kOnHost = std::is_same_v<Exec::memory_space, Kokkos::HostSpace>;

// A team's work is divided among this many lanes. On a GPU each is a thread, and on a CPU a thread takes
// many, so no sum depends on the size of a team.
constexpr int kLanes = 128;

// On a GPU, the instance that launches on ops::Stream::of_kernels.
const Exec& space();

template <class Policy, class Body>
void launch(const char* label, const Policy& policy, const Body& body) {
  const ops::Region region(label);
  // Kokkos would pass a closure of over 512 bytes in constant memory, and wait for the kernel before.
  const auto light =
      Kokkos::Experimental::require(policy, Kokkos::Experimental::WorkItemProperty::HintLightWeight);
  if constexpr (kOnHost) {
    if (runtime::captured != nullptr)
      return runtime::captured->push_back([=] { Kokkos::parallel_for(label, light, body); });
  }
  Kokkos::parallel_for(label, light, body);
}

// body(i) for each i below `count`.
template <class Body>
void for_each(const char* label, Index count, const Body& body) {
  launch(label, Kokkos::RangePolicy<Exec, Kokkos::IndexType<Index>>(space(), 0, count), body);
}

struct League {
  Index teams;
  Index shared_floats = 0;  // of each team: on a GPU, at most 47 KiB
};

// A CPU has little scratch memory at level 0.
constexpr int kScratchLevel = kOnHost ? 1 : 0;

template <class Body>
void for_each_team(ops::Target target, const char* label, const League& league, const Body& body) {
  if (league.teams == 0) return;
  // A rehearsal's teams have several threads, as a GPU's do. More would only wait longer at their barriers.
  const int host_threads = target == ops::Target::rehearsal && space().concurrency() > 1 ? 2 : 1;
  Kokkos::TeamPolicy<Exec> policy(space(), static_cast<int>(league.teams), kOnHost ? host_threads : kLanes);
  if (league.shared_floats > 0) {
    const int bytes = static_cast<int>(league.shared_floats * sizeof(float)) + kAccessBytes;
    policy.set_scratch_size(kScratchLevel, Kokkos::PerTeam(bytes));
  }
  launch(label, policy, body);
}

// All of League::shared_floats, once.
KOKKOS_INLINE_FUNCTION float* shared_floats(const Team& team, Index count) {
  return static_cast<float*>(team.team_scratch(int{kScratchLevel})
                                 .get_shmem_aligned(count * Index{sizeof(float)}, Index{kAccessBytes}));
}

// body(i) for each i below `count`. The same i and count always fall to the same thread.
template <class Body>
KOKKOS_FORCEINLINE_FUNCTION void team_for(const Team& team, Index count, const Body& body) {
  Kokkos::parallel_for(Kokkos::TeamThreadRange(team, static_cast<int>(count)), body);
}

// body(col) for the first column of each pack of a row. Neighbouring threads of a GPU take neighbouring
// packs.
template <class Body>
KOKKOS_FORCEINLINE_FUNCTION void team_for_packs(const Team& team, Index cols, const Body& body) {
  team_for(team, ceil_div(cols, kPack), [&](int pack) { body(Index{pack} * kPack); });
}

template <class Body>
struct EachPack {
  static constexpr Index kPiece = kLanes * kPack;

  Body body;
  Index cols;
  int pieces;  // in a row

  KOKKOS_FUNCTION void operator()(const Team& team) const {
    const Index row = team.league_rank() / pieces;
    const Range piece = piece_of(cols, kPiece, team.league_rank() % pieces);
    team_for_packs(team, piece.size(), [&](Index col) { body(row, piece.begin + col); });
  }
};

// body(row, col) for each pack of a matrix.
template <class Body>
void for_each_pack(ops::Target target, const char* label, Index rows, Index cols, const Body& body) {
  const int pieces = static_cast<int>(ceil_div(cols, EachPack<Body>::kPiece));
  for_each_team(target, label, {rows * pieces}, EachPack<Body>{body, cols, pieces});
}

// Joins one number from each lane in a fixed tree, and gives all threads the result.
class Reducer {
 public:
  static constexpr int kGroups = 16;
  static constexpr int kFloats = kLanes + kGroups;

  KOKKOS_FUNCTION Reducer(const Team& team, float* shared) : team_(team), shared_(shared) {}
  KOKKOS_FUNCTION explicit Reducer(const Team& team) : Reducer(team, shared_floats(team, kFloats)) {}

  template <class OfLane>
  KOKKOS_FORCEINLINE_FUNCTION float sum(const OfLane& of_lane) const {
    return reduce(of_lane, [](float a, float b) { return a + b; });
  }
  template <class OfLane>
  KOKKOS_FORCEINLINE_FUNCTION float largest(const OfLane& of_lane) const {
    return reduce(of_lane, [](float a, float b) { return std::fmax(a, b); });
  }

  // Of the elements of terms(col), a pack, over a row.
  template <class Terms>
  KOKKOS_FORCEINLINE_FUNCTION float sum_of_row(Index cols, const Terms& terms) const {
    return sum([&](int lane) {
      float total = 0;
      for (Index col = lane * kPack; col < cols; col += kLanes * kPack)
        total += sum_of(terms(col), width_at(cols, col));
      return total;
    });
  }

 private:
  // Two barriers also keep one call from overwriting what the one before still reads.
  template <class OfLane, class Join>
  KOKKOS_FORCEINLINE_FUNCTION float reduce(const OfLane& of_lane, const Join& join) const {
    float* const groups = shared_ + kLanes;
    team_for(team_, kLanes, [&](int lane) { shared_[lane] = of_lane(lane); });
    team_.team_barrier();
    team_for(team_, kGroups, [&](int group) {
      float joined = shared_[group];
      for (int i = 1; i < kLanes / kGroups; ++i) joined = join(joined, shared_[group + i * kGroups]);
      groups[group] = joined;
    });
    team_.team_barrier();
    float joined = groups[0];
    for (int group = 1; group < kGroups; ++group) joined = join(joined, groups[group]);
    return joined;
  }

  const Team& team_;
  float* shared_;
};

template <class Body>
KOKKOS_FORCEINLINE_FUNCTION void team_once(const Team& team, const Body& body) {
  Kokkos::single(Kokkos::PerTeam(team), body);
}

}  // namespace lockstep::portable
