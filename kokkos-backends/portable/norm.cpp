// Some lanes take a run of a row. They read it several times, but only the first time from memory.
#include <cmath>
#include <cstdint>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"
#include "portable/passes.hpp"

namespace lockstep::portable {
namespace {

struct Statistics {
  float mean;
  float inverse_deviation;

  KOKKOS_FORCEINLINE_FUNCTION Pack normalise(const Pack& x) const { return inverse_deviation * (x - mean); }
};

// One lane's share of a run: every `lanes`-th pack.
struct Run {
  int number;  // counted through all rows
  int row, first_col, width;
  int lane, lanes;  // the lane is counted through its team

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void for_packs(const Body& body) const {
    for (int h = (lane & (lanes - 1)) * kPack; h < width; h += lanes * kPack) body(h);
  }
  template <class Terms>
  KOKKOS_FORCEINLINE_FUNCTION float sum(const Terms& terms) const {
    float total = 0;
    for_packs([&](Index h) { total += sum_of(terms(h), width_at(width, h)); });
    return total;
  }
  KOKKOS_FORCEINLINE_FUNCTION Pack read(const ConstTensor& from, Index h) const {
    return load(from, row, first_col + h, width_at(width, h));
  }
  KOKKOS_FORCEINLINE_FUNCTION void write(const Tensor& to, Index h, const Pack& pack) const {
    store(to, row, first_col + h, width_at(width, h), pack);
  }
};

// Lanes add up their sums in groups of this many.
constexpr int kGroup = 8;
constexpr int kGroups = kLanes / kGroup;

// A run as narrow as a head would leave most of a team idle, so a team takes several side by side.
struct Runs {
  int width, in_row, count;
  int lanes = kGroup;  // of each: a power of two

  Runs(const ops::LayerNorm& norm, ConstTensor x)
      : width(static_cast<int>(norm.gain.cols)),
        in_row(static_cast<int>(x.cols / width)),
        count(static_cast<int>(x.rows * in_row)) {
    while (lanes < kLanes && lanes * kPack < width) lanes *= 2;
  }
  KOKKOS_FORCEINLINE_FUNCTION int in_team() const { return kLanes / lanes; }
  KOKKOS_FORCEINLINE_FUNCTION Run at(int number, int lane) const {
    return {number, number / in_row, number % in_row * width, width, lane, lanes};
  }
};

// A team's runs, and the means that it has taken over each.
class RunTeam {
 public:
  enum Mean : std::uint8_t { of_x, variance, of_d_normal, along };

  static League league(const Runs& runs) { return {ceil_div(runs.count, runs.in_team()), kFloats}; }

  KOKKOS_FUNCTION RunTeam(const Team& team, const Runs& runs)
      : team_(team), runs_(runs), of_lanes_(shared_floats(team, kFloats)) {}

  // body(its share of a run) for each lane that has one.
  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void for_lanes(const Body& body) const {
    team_for(team_, kLanes, [&](int lane) {
      const int number = team_.league_rank() * runs_.in_team() + lane / runs_.lanes;
      if (number < runs_.count) body(runs_.at(number, lane));
    });
  }

  // Of the elements that each lane's sum_of_share(run) adds.
  template <class SumOfShare>
  KOKKOS_FORCEINLINE_FUNCTION void take(Mean mean, const SumOfShare& sum_of_share) const {
    for_lanes([&](const Run& run) { of_lanes_[run.lane] = sum_of_share(run); });
    team_.team_barrier();
    team_for(team_, kGroups, [&](int group) {
      of_groups(mean)[group] = sum_of(pack_of([&](int i) { return of_lanes_[group * kGroup + i]; }));
    });
    team_.team_barrier();
  }
  KOKKOS_FORCEINLINE_FUNCTION float operator()(Mean mean, const Run& run) const {
    const float* const groups = of_groups(mean) + (run.lane & -run.lanes) / kGroup;
    float sum = 0;
    for (int group = 0; group < run.lanes / kGroup; ++group) sum += groups[group];
    return sum / static_cast<float>(run.width);
  }

  KOKKOS_FORCEINLINE_FUNCTION void take_statistics(const ops::LayerNorm& norm, const ConstTensor& x) const {
    if (norm.centred)
      take(of_x, [&](const Run& run) { return run.sum([&](Index h) { return run.read(x, h); }); });
    take(variance, [&](const Run& run) {
      const float mean = norm.centred ? (*this)(of_x, run) : 0;
      return run.sum([&](Index h) {
        const Pack centred = run.read(x, h) - mean;
        return centred * centred;
      });
    });
  }
  KOKKOS_FORCEINLINE_FUNCTION Statistics statistics(const ops::LayerNorm& norm, const Run& run) const {
    return {norm.centred ? (*this)(of_x, run) : 0, 1 / std::sqrt((*this)(variance, run) + norm.epsilon)};
  }

 private:
  static_assert(kGroup == kPack);
  static constexpr int kFloats = kLanes + (along + 1) * kGroups;

  KOKKOS_FORCEINLINE_FUNCTION float* of_groups(Mean mean) const {
    return of_lanes_ + kLanes + mean * kGroups;
  }

  const Team& team_;
  const Runs& runs_;
  float* of_lanes_;
};

KOKKOS_FORCEINLINE_FUNCTION Pack gain_at(const ops::LayerNorm& norm, Index h) {
  return load(norm.gain, 0, h) - -norm.gain_offset;
}

}  // namespace

void Kernels::layer_norm_forward(const ops::LayerNorm& norm, ConstTensor x, Tensor y) const {
  const Runs runs(norm, x);
  for_each_team(
      target(), "ops::layer_norm::forward", RunTeam::league(runs), KOKKOS_LAMBDA(const Team& team) {
        const RunTeam means(team, runs);
        means.take_statistics(norm, x);
        means.for_lanes([&](const Run& run) {
          const Statistics own = means.statistics(norm, run);
          run.for_packs([&](Index h) {
            const Pack scaled = own.normalise(run.read(x, h)) * gain_at(norm, h);
            run.write(y, h, norm.centred ? scaled + load(norm.bias, 0, h) : scaled);
          });
        });
      });
}

void Kernels::layer_norm_backward(const ops::LayerNorm& norm, ConstTensor x, ConstTensor d_y,
                                  ConstTensor d_residual, const ops::LayerNormGradients& d,
                                  Vector<float> scratch) const {
  const Runs runs(norm, x);
  const Index chunks = ceil_div(x.rows, ops::kNormChunkRows);
  const Tensor partial = dense_tensor(row_of(scratch).data, Precision::fp32, 2 * chunks, runs.width);
  const Tensor gain_sums = partial.slice_rows({0, chunks});
  const Tensor bias_sums = partial.slice_rows({chunks, 2 * chunks});
  const Matrix<float> kept{scratch.data + 2 * chunks * runs.width, runs.count, 2, 2};
  const Tensor d_x = d.x;

  for_each_team(
      target(), "ops::layer_norm::backward_input", RunTeam::league(runs), KOKKOS_LAMBDA(const Team& team) {
        const RunTeam means(team, runs);
        const auto d_normal = [&](const Run& run, Index h) { return run.read(d_y, h) * gain_at(norm, h); };
        means.take_statistics(norm, x);
        if (norm.centred) {
          means.take(RunTeam::of_d_normal,
                     [&](const Run& run) { return run.sum([&](Index h) { return d_normal(run, h); }); });
        }
        means.take(RunTeam::along, [&](const Run& run) {
          const Statistics own = means.statistics(norm, run);
          return run.sum([&](Index h) { return d_normal(run, h) * own.normalise(run.read(x, h)); });
        });
        means.for_lanes([&](const Run& run) {
          const Statistics own = means.statistics(norm, run);
          const float mean = norm.centred ? means(RunTeam::of_d_normal, run) : 0;
          const float along = means(RunTeam::along, run);
          run.for_packs([&](Index h) {
            const Pack through =
                own.inverse_deviation * ((d_normal(run, h) - mean) + -along * own.normalise(run.read(x, h)));
            run.write(d_x, h, is_given(d_residual) ? through + run.read(d_residual, h) : through);
            if (h > 0) return;
            kept(run.number, 0) = own.mean;
            kept(run.number, 1) = own.inverse_deviation;
          });
        });
        team.team_barrier();
      });
  if (d.gain.empty() && d.bias.empty()) return;

  // A team takes a strip of a chunk's columns. Where that is narrow, its lanes take turns at the runs.
  constexpr int kTeamWidth = kLanes * kPack;
  const int strips = static_cast<int>(ceil_div(runs.width, kTeamWidth));
  for_each_team(
      target(), "ops::layer_norm::backward_chunks", {chunks * strips, 2 * kTeamWidth},
      KOKKOS_LAMBDA(const Team& team) {
        float* const of_gain = shared_floats(team, 2 * kTeamWidth);  // [turns, lanes of a run, kPack]
        float* const of_bias = of_gain + kTeamWidth;
        const int chunk = team.league_rank() / strips;
        const Range rows = piece_of(x.rows, ops::kNormChunkRows, chunk);
        const Range cols = piece_of(runs.width, kTeamWidth, team.league_rank() % strips);
        team_for(team, kLanes, [&](int lane) {
          const Index h = cols.begin + lane % runs.lanes * kPack;
          Pack gain_sum{};
          Pack bias_sum{};
          for (int number = static_cast<int>(rows.begin) * runs.in_row + lane / runs.lanes;
               number < rows.end * runs.in_row && h < cols.end; number += runs.in_team()) {
            const Run run = runs.at(number, lane);
            const Pack gradient = run.read(d_y, h);
            gain_sum =
                gain_sum + gradient * Statistics{kept(number, 0), kept(number, 1)}.normalise(run.read(x, h));
            bias_sum = bias_sum + gradient;
          }
          store(of_gain + lane * kPack, kPack, gain_sum);
          store(of_bias + lane * kPack, kPack, bias_sum);
        });
        team.team_barrier();
        team_for_packs(team, cols.size(), [&](Index col) {
          const auto total = [&](const float* of_lanes) {
            Pack sum{};
            for (Index at = col; at < kTeamWidth; at += runs.lanes * kPack)
              sum = sum + load(of_lanes + at, kPack);
            return sum;
          };
          store(gain_sums, chunk, cols.begin + col, total(of_gain));
          if (norm.centred) store(bias_sums, chunk, cols.begin + col, total(of_bias));
        });
        team.team_barrier();
      });
  if (!d.gain.empty()) sum_rows(target(), gain_sums, chunks / d.gain.rows, d.gain);
  if (!d.bias.empty()) sum_rows(target(), bias_sums, chunks / d.bias.rows, d.bias);
}

}  // namespace lockstep::portable
