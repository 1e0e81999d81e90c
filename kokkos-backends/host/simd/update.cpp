#include "ops/update.hpp"

#include <algorithm>
#include <bit>

#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"

// The compiler vectorises these loops over the rules' own definitions, and may not change a rounding in doing
// so.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// Elements in a task: whole blocks, and long enough for the hardware's prefetcher.
constexpr Index kUpdateRun = 4 * ops::kBlock;

template <class Rule>
void update_run(Rule rule, ops::UpdateRates rates, const float* HWY_RESTRICT gradient_sum,
                float* HWY_RESTRICT weights, Matrix<float> moments) {
  for (Index i = 0; i < moments.cols; ++i) {
    float state[ops::kMostMoments] = {};
    for (int m = 0; m < Rule::kMoments; ++m) state[m] = moments(m, i);
    weights[i] -= rates.lr * rates.direction(rule, gradient_sum[i], weights[i], state);
    for (int m = 0; m < Rule::kMoments; ++m) moments(m, i) = state[m];
  }
}

template <class Rule>
void find_directions(Rule rule, ops::UpdateRates rates, const float* gradient_sum, const float* weights,
                     Matrix<const float> moments, float* HWY_RESTRICT directions) {
  for (Index i = 0; i < moments.cols; ++i) {
    float state[ops::kMostMoments] = {};
    for (int m = 0; m < Rule::kMoments; ++m) state[m] = moments(m, i);
    directions[i] = rates.direction(rule, gradient_sum[i], weights[i], state);
  }
}

// In the order of ops::UpdateSquares. `terms` is room for a block, and may be `values`.
float squares_of_block(const float* values, Index count, float* terms) {
  const auto padded = static_cast<Index>(std::bit_ceil(static_cast<std::size_t>(count)));
  for_each_vector(count, [&](auto at) HWY_ATTR { at.store(at.load(values) * at.load(values), terms); });
  std::fill(terms + count, terms + padded, 0.0F);
  for (Index half = padded / 2; half > 0; half /= 2)
    for_each_vector(half, [&](auto at) HWY_ATTR { at.store(at.load(terms) + at.load(terms + half), terms); });
  return terms[0];
}

}  // namespace

void Kernels::update(const ops::Update& update) const {
  workers_.run_pieces("host::update", update.weights.size, kUpdateRun, [&](Range run) {
    std::visit(
        [&](auto rule) {
          update_run(rule, update.rates, &update.gradient_sum[run.begin], &update.weights[run.begin],
                     update.moments.slice_cols(run));
        },
        update.rule);
    if (!update.rounded.empty())
      copy_rows(row_of(update.weights).slice_cols(run), update.rounded.slice_cols(run));
  });
}

void Kernels::measure_update(const ops::Update& update, const ops::UpdateSquares& squares) const {
  const Index size = update.weights.size;
  workers_.run("host::measure_update", ceil_div(size, kUpdateRun), [&](Index task, float* scratch) {
    const Range run = piece_of(size, kUpdateRun, task);
    for (Index block = run.begin / squares.block; block < ceil_div(run.end, squares.block); ++block) {
      const Range part = piece_of(size, squares.block, block);
      const float* const weights = &update.weights[part.begin];
      std::visit(
          [&](auto rule) {
            find_directions(rule, update.rates, &update.gradient_sum[part.begin], weights,
                            update.moments.slice_cols(part), scratch);
          },
          update.rule);
      squares.directions[block] = squares_of_block(scratch, part.size(), scratch);
      squares.weights[block] = squares_of_block(weights, part.size(), scratch);
    }
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
