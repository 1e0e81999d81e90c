#include "ops/update.hpp"

#include <array>
#include <functional>
#include <variant>

#include "ops/device.hpp"
#include "ops/operands.hpp"

namespace lockstep::ops {
namespace {

// Calls work(rule, number, elements) for each block.
template <class Work>
void for_each_block(const char* label, const Update& update, Index length, const Work& work) {
  const auto task = [&](Index block) {
    std::visit([&](auto rule) { work(rule, block, piece_of(update.weights.size, length, block)); },
               update.rule);
  };
  run_on_host_threads(label, ceil_div(update.weights.size, length), std::cref(task));
}

template <class Rule>
std::array<float, kMostMoments> moments_at(const Matrix<float>& moments, Index i) {
  std::array<float, kMostMoments> state{};
  for (int m = 0; m < Rule::kMoments; ++m) state[m] = moments(m, i);
  return state;
}

// In the order of UpdateSquares.
template <class Value>
float sum_of_squares(Range block, const Value& value) {
  std::array<float, kBlock> terms{};
  for (Index i = 0; i < block.size(); ++i) {
    const float term = value(block.begin + i);
    terms[i] = term * term;
  }
  for (Index half = kBlock / 2; half > 0; half /= 2) {
    for (Index i = 0; i < half; ++i) terms[i] += terms[half + i];
  }
  return terms[0];
}

}  // namespace

void update_on_host(const Update& update) {
  for_each_block(
      "ops::host_update", update, kBlock, [&]<class Rule>(Rule rule, Index /*number*/, Range block) {
        const UpdateRates rates = update.rates;
        for (Index i = block.begin; i < block.end; ++i) {
          auto state = moments_at<Rule>(update.moments, i);
          update.weights[i] -=
              rates.lr * rates.direction(rule, update.gradient_sum[i], update.weights[i], state.data());
          for (int m = 0; m < Rule::kMoments; ++m) update.moments(m, i) = state[m];
        }
        if (update.rounded.empty()) return;
        with_storage_type(update.rounded.precision, [&]<class Real>(Real /*zero*/) {
          Real* const rounded = update.rounded.as<Real>().data;
          for (Index i = block.begin; i < block.end; ++i) rounded[i] = Real(update.weights[i]);
        });
      });
}

void measure_update_on_host(const Update& update, const UpdateSquares& squares) {
  for_each_block(
      "ops::host_measure_update", update, squares.block,
      [&]<class Rule>(Rule rule, Index number, Range block) {
        squares.weights[number] = sum_of_squares(block, [&](Index i) { return update.weights[i]; });
        squares.directions[number] = sum_of_squares(block, [&](Index i) {
          auto state = moments_at<Rule>(update.moments, i);
          return update.rates.direction(rule, update.gradient_sum[i], update.weights[i], state.data());
        });
      });
}

}  // namespace lockstep::ops
