#pragma once

#include <Kokkos_Core.hpp>
#include <type_traits>

#include "core/index.hpp"

// The part of Kokkos that the kernels use, which versions 3.4 to 5 share.
namespace lockstep::portable {

using Exec = Kokkos::DefaultExecutionSpace;
using Team = Kokkos::TeamPolicy<Exec>::member_type;

constexpr bool kOnHost = std::is_same_v<Exec::memory_space, Kokkos::HostSpace>;

inline auto each(Index count) { return Kokkos::RangePolicy<Exec, Kokkos::IndexType<Index>>(0, count); }

// The team's size is fixed, because it decides the order of a team's sums.
inline auto teams(Index count) {
  return Kokkos::TeamPolicy<Exec>(static_cast<int>(count), kOnHost ? 1 : 128);
}

// Body for each i below `count`, shared among the team.
template <class Body>
KOKKOS_INLINE_FUNCTION void team_for(const Team& team, Index count, const Body& body) {
  Kokkos::parallel_for(Kokkos::TeamThreadRange(team, count), body);
}

// In double precision: on a CPU this is one chain of additions, as long as a vocabulary.
template <class Term>
KOKKOS_INLINE_FUNCTION float team_sum(const Team& team, Index count, const Term& term) {
  double total = 0;
  Kokkos::parallel_reduce(
      Kokkos::TeamThreadRange(team, count), [&](Index i, double& sum) { sum += term(i); }, total);
  return static_cast<float>(total);
}

template <class Body>
KOKKOS_INLINE_FUNCTION void team_once(const Team& team, const Body& body) {
  Kokkos::single(Kokkos::PerTeam(team), body);
}

}  // namespace lockstep::portable
