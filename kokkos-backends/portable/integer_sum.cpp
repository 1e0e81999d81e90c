#include "ops/integer_sum.hpp"

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

// Words pass through memory as the floats that have their bits.
struct WordPack {
  ops::Word values[kPack] = {};

  KOKKOS_FORCEINLINE_FUNCTION void read(const ops::Word* from, int width) {
    const Pack bits = load(reinterpret_cast<const float*>(from), width);
    for (int i = 0; i < kPack; ++i) values[i] = reinterpret_bits<ops::Word>(bits[i]);
  }
  KOKKOS_FORCEINLINE_FUNCTION void write(ops::Word* to, int width) const {
    store(reinterpret_cast<float*>(to), width,
          pack_of([&](int i) { return reinterpret_bits<float>(values[i]); }));
  }
  // Returns what the rounding leaves over. A number that does not fit shows in the bound.
  KOKKOS_FORCEINLINE_FUNCTION Pack add_rounded(const Pack& terms) {
    return pack_of([&](int i) {
      const float rounded = std::rint(terms[i]);
      values[i] += std::fabs(rounded) < 0x1p31F ? static_cast<std::int32_t>(rounded) : 0;
      return terms[i] - rounded;
    });
  }
  KOKKOS_FORCEINLINE_FUNCTION Pack floats() const {
    return pack_of([&](int i) { return static_cast<float>(static_cast<std::int32_t>(values[i])); });
  }
};

struct AddRounded {
  static constexpr Index kSharedFloats = kLanes + Reducer::kFloats;

  ops::RoundedSum sum;
  const std::byte *first_term, *second_term;  // a GPU cannot read the list

  KOKKOS_FORCEINLINE_FUNCTION Pack term(Index number, Index at, int width) const {
    const std::byte* const data = number == 0 ? first_term : number == 1 ? second_term : sum.terms[number];
    return load(ConstTensor{data, sum.precision}, 0, sum.elements.begin + at, width);
  }

  KOKKOS_FUNCTION void operator()(const Team& team) const {
    const Index number = team.league_rank();
    const Range block = piece_of(sum.elements.size(), sum.block, number);
    const float scale = sum.grids.scale(number);
    float* const shared = shared_floats(team, kSharedFloats);
    const Reducer reducer(team, shared + kLanes);
    auto* const checksums = reinterpret_cast<ops::Word*>(shared);  // of each lane
    team_for(team, kLanes, [&](int lane) { checksums[lane] = 0; });
    double bound = 0;
    for (Index t = 0; t < sum.count; ++t) {
      const float largest = reducer.largest([&](int lane) {
        float most = 0;
        for (Index at = block.begin + lane * kPack; at < block.end; at += kLanes * kPack) {
          const Pack values = term(t, at, width_at(block.end, at));
          for (int i = 0; i < kPack; ++i)
            most = std::fabs(values[i]) <= FLT_MAX ? std::fmax(most, std::fabs(values[i])) : INFINITY;
        }
        return most;
      });
      bound += ops::bound_of(largest, scale);
    }
    const float squares = reducer.sum_of_row(block.size(), [&](Index offset) {
      const Pack total = add(block.begin + offset, width_at(block.size(), offset), scale);
      ops::Word bits = 0;
      for (int i = 0; i < kPack; ++i) bits += reinterpret_bits<ops::Word>(total[i]);
      checksums[offset / kPack % kLanes] += bits;
      return total * total;
    });
    team_once(team, [&] {
      if (!sum.bounds.empty()) sum.bounds[number] = bound + (sum.adds_to_bounds ? sum.bounds[number] : 0);
      if (!sum.block_squares.empty()) sum.block_squares[number] = squares;
      if (sum.block_checksums.empty()) return;
      ops::Word checksum = 0;
      for (int lane = 0; lane < kLanes; ++lane) checksum += checksums[lane];
      sum.block_checksums[number] = checksum;
    });
  }

  // Returns the floats.
  KOKKOS_FORCEINLINE_FUNCTION Pack add(Index at, int width, float scale) const {
    WordPack coarse, fine;
    if (sum.earlier.rows > 0) coarse.read(&sum.earlier(0, at), width);
    if (sum.earlier.rows > 1) fine.read(&sum.earlier(1, at), width);
    for (Index t = 0; t < sum.count; ++t) {
      const Pack rest = coarse.add_rounded(scale * term(t, at, width));
      if (sum.fine_scale > 0) fine.add_rounded(sum.fine_scale * rest);
    }
    if (sum.words.rows > 0) coarse.write(&sum.words(0, at), width);
    if (sum.words.rows > 1) fine.write(&sum.words(1, at), width);
    if (sum.floats.empty()) return {};
    const Pack steps = coarse.floats();
    const Pack total =
        (1 / scale) * (sum.fine_scale > 0 ? steps + (1 / sum.fine_scale) * fine.floats() : steps);
    store(&sum.floats[at], width, total);
    return total;
  }
};

template <class Number>
void add_numbers(Vector<const std::byte> term, Memory sum) {
  const auto* const terms = reinterpret_cast<const Number*>(term.data);
  const Vector<Number> sums = vector_of<Number>(sum);
  for_each(
      "ops::add_exactly", sums.size, KOKKOS_LAMBDA(Index i) { sums[i] += terms[i]; });
}

}  // namespace

void Kernels::add_rounded(const ops::RoundedSum& sum) const {
  for_each_team(
      target(), "ops::add_rounded", {ceil_div(sum.elements.size(), sum.block), AddRounded::kSharedFloats},
      AddRounded{sum, sum.count > 0 ? sum.terms[0] : nullptr, sum.count > 1 ? sum.terms[1] : nullptr});
}

void Kernels::add_exactly(ops::Summand type, Vector<const std::byte> term, Memory sum) const {
  type == ops::Summand::word ? add_numbers<ops::Word>(term, sum) : add_numbers<double>(term, sum);
}

void Kernels::survey_bounds(const ops::Bounds& bounds, Vector<ops::Survey> surveys) const {
  constexpr Index kFloats = kLanes * sizeof(ops::Survey) / sizeof(float);
  for_each_team(
      target(), "ops::survey_bounds", {surveys.size, kFloats}, KOKKOS_LAMBDA(const Team& team) {
        auto* const of_lanes = reinterpret_cast<ops::Survey*>(shared_floats(team, kFloats));
        const Range blocks = bounds.tensors[team.league_rank()];
        const Index lanes = blocks.size() < kLanes ? blocks.size() : kLanes;
        team_for(team, lanes, [&](int lane) {
          ops::Survey survey{};
          for (Index block = blocks.begin + lane; block < blocks.end; block += kLanes)
            survey += ops::Survey::of(bounds.grids, block, bounds.sums[block]);
          of_lanes[lane] = survey;
        });
        team.team_barrier();
        team_once(team, [&] {
          ops::Survey survey{};
          for (Index lane = 0; lane < lanes; ++lane) survey += of_lanes[lane];
          surveys[team.league_rank()] = survey;
        });
      });
}

void Kernels::revise_grids(const ops::Bounds& bounds, const ops::Revision& revision) const {
  for_each_team(
      target(), "ops::revise_grids", {bounds.tensors.size}, KOKKOS_LAMBDA(const Team& team) {
        const Range blocks = bounds.tensors[team.league_rank()];
        team_for(team, blocks.size(), [&](int offset) {
          const Index block = blocks.begin + offset;
          const float measured = bounds.grids.measured(block, bounds.sums[block]);
          revision.expected[block] = revision.after(revision.expected[block],
                                                    std::fmax(measured, revision.floors[team.league_rank()]));
        });
      });
}

}  // namespace lockstep::portable
