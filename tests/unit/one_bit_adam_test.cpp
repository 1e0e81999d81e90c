// 1-bit Adam's kernels and coefficients, against the algorithm written plainly in doubles.
#include "zero/one_bit_adam.hpp"

#include <deque>

#include "kernel_fixture.hpp"

namespace lockstep::testing {
namespace {

using ops::SignPacket;
using Values = std::vector<double>;

constexpr int kRanks = 3;
constexpr Index kSize = 2 * SignPacket::kElements + 45;
constexpr Index kPackets = ops::packets_for(kSize);
constexpr Index kFreeze = 4;
constexpr double kSumToMean = 1.0 / (kRanks * 1024);  // with a loss scale
constexpr double kNorm = 2;                           // so that all is clipped by half

const optim::Settings kSettings{.type = optim::Rule::one_bit_adam,
                                .lr = 0.01,
                                .schedule = optim::Decay::constant,
                                .beta1 = 0.9,
                                .beta2 = 0.99,
                                .epsilon = 1e-8,
                                .weight_decay = 0.1,
                                .clip = 1,
                                .freeze_step = kFreeze};

// Returns signs times mean magnitudes, and keeps the rest in `error`.
Values compress(Values values, Values& error) {
  for (Index i = 0; i < kSize; ++i) error[i] = std::clamp(values[i] + error[i], -3.0, 3.0);
  for (Index first = 0; first < kSize; first += 128) {
    const Index end = std::min(first + 128, kSize);
    double magnitude = 0;
    for (Index i = first; i < end; ++i) magnitude += std::abs(error[i]) / (end - first);
    for (Index i = first; i < end; ++i) {
      values[i] = error[i] < 0 ? -magnitude : magnitude;
      error[i] -= values[i];
    }
  }
  return values;
}

struct Definition {
  Values weights;
  Values first = Values(kSize), second = Values(kSize), server_error = Values(kSize);
  std::vector<Values> worker_errors = std::vector(kRanks, Values(kSize));

  // `sums` are [ranks, elements].
  void update(Index number, const Doubles& sums) {
    const auto gradient = [&](int rank, Index i) {
      return sums(rank, i) * kRanks * kSumToMean / (kNorm + 1e-6);
    };
    const auto denominator = [&](Index i) {
      return std::sqrt(second[i] / (1 - std::pow(0.99, std::min(number, kFreeze)))) + 1e-8;
    };
    Values direction(kSize);
    if (number <= kFreeze) {
      for (Index i = 0; i < kSize; ++i) {
        double mean = 0;
        for (int rank = 0; rank < kRanks; ++rank) mean += gradient(rank, i) / kRanks;
        first[i] = 0.9 * first[i] + 0.1 * mean;
        second[i] = 0.99 * second[i] + 0.01 * mean * mean;
        direction[i] = first[i] / (1 - std::pow(0.9, number)) / denominator(i);
      }
    } else {
      for (int rank = 0; rank < kRanks; ++rank) {
        Values own(kSize);
        for (Index i = 0; i < kSize; ++i)
          own[i] = (0.9 * first[i] + 0.1 * gradient(rank, i)) / denominator(i);
        own = compress(own, worker_errors[rank]);
        for (Index i = 0; i < kSize; ++i) direction[i] += own[i] / kRanks;
      }
      direction = compress(direction, server_error);
      for (Index i = 0; i < kSize; ++i) first[i] = direction[i] * denominator(i);
    }
    for (Index i = 0; i < kSize; ++i) weights[i] -= 0.01 * (direction[i] + 0.1 * weights[i]);
  }
};

// One process in the roles of all ranks.
class OneBitAdam : public EachBackEnd {
 protected:
  OneBitAdam() {
    for (int rank = 0; rank < kRanks; ++rank) worker_errors_.emplace_back(Doubles{1, kSize});
  }

  // A rank from `active_ranks` on has no gradient, and its row is zero.
  void update(Index number, const Doubles& sums, int active_ranks = kRanks) {
    const optim::Update update(kSettings, {number - 1, 0}, kSumToMean, kNorm);
    const OnDevice total(multiply({1, kRanks, Values(kRanks, 1)}, sums));
    const optim::Slice slice{total.row(), weights_.row(), Tensor(moments_).as<float>(), rounded_,
                             model::OptimizerGroup::matrices};
    if (number <= kFreeze) return update.apply(kernels(), slice);

    const ops::OneBitAdam rule = zero::one_bit_coefficients(update, slice, kRanks);
    const Matrix<SignPacket> signs{vector_of<SignPacket>(signs_.memory()).data, kRanks + 1, kPackets,
                                   kPackets};
    const OnDevice rows(sums);
    for (int rank = 0; rank < kRanks; ++rank) {
      const Vector<float> own{Tensor(rows).as<float>().row(rank), rank < active_ranks ? kSize : 0};
      ops::propose_signs(rule, own, slice.moment(0), slice.moment(1), worker_errors_[rank].row(),
                         {signs.row(rank), kPackets});
    }
    const Vector<SignPacket> mean{signs.row(kRanks), kPackets};
    ops::average_signs(signs.slice_rows({0, kRanks}), server_error_.row(), mean);
    ops::follow_signs(rule, mean, slice.weights, slice.moment(0), slice.moment(1));
    kernels().convert(row_of(slice.weights), rounded_);
  }

  std::mt19937 random_{8};
  OnDevice weights_{random_matrix(random_, 1, kSize)};
  OnDevice rounded_{1, kSize, Precision::bf16};
  OnDevice moments_{Doubles{2, kSize}};
  OnDevice server_error_{Doubles{1, kSize}};
  std::deque<OnDevice> worker_errors_;
  ops::Allocation signs_{"test::signs", (kRanks + 1) * kPackets* Index{sizeof(SignPacket)}};
};

TEST_P(OneBitAdam, FollowsItsDefinitionThroughTheFreeze) {
  Definition expected{weights_.read().values};
  for (Index number = 1; number <= kFreeze + 8; ++number) {
    SCOPED_TRACE(number);
    const int active_ranks = number % 3 == 0 ? 2 : kRanks;
    Doubles sums = random_matrix(random_, kRanks, kSize, 1024);
    for (int rank = 0; rank < kRanks; ++rank) {
      for (Index i = 0; i < kSize; ++i) {
        const bool unused = rank >= active_ranks || (i % 50 == 0 && number <= kFreeze + 2);
        sums(rank, i) = unused ? 0 : std::ldexp(sums(rank, i), static_cast<int>(-(i % 11)));
      }
    }
    expected.update(number, sums);
    update(number, sums, active_ranks);

    Values moments = expected.first;
    moments.insert(moments.end(), expected.second.begin(), expected.second.end());
    EXPECT_LT(relative_error(moments_.read().values, moments), 1e-5);
    EXPECT_LT(relative_error(weights_.read().values, expected.weights), 1e-6);
    EXPECT_LT(relative_error(rounded_, {1, kSize, expected.weights}), 1e-6);
    EXPECT_LT(relative_error(server_error_.read().values, expected.server_error), 1e-5);
    for (int rank = 0; rank < kRanks; ++rank)
      EXPECT_LT(relative_error(worker_errors_[rank].read().values, expected.worker_errors[rank]), 1e-5);
  }
}

TEST_P(OneBitAdam, ElementsWithoutVarianceTakeBoundedSteps) {
  // Elements 0 and 1 have neighbours with gradients; the second packet has none before the freeze.
  const auto wakes = [](Index i) { return i == 1 || i / SignPacket::kElements == 1; };
  const Values start = weights_.read().values;
  constexpr Index kSteps = 100;
  for (Index number = 1; number <= kSteps; ++number) {
    Doubles sums = random_matrix(random_, kRanks, kSize, 1024);
    for (int rank = 0; rank < kRanks; ++rank) {
      sums(rank, 0) = 0;
      for (Index i = 0; i < kSize; ++i) {
        if (wakes(i)) sums(rank, i) = number <= kFreeze ? 0 : 1e30;
      }
    }
    const Values before = weights_.read().values;
    update(number, sums);
    const Values after = weights_.read().values;
    for (Index i = 0; i < kSize; ++i)
      ASSERT_LE(std::abs(after[i] - before[i] * (1 - 0.01 * 0.1)), 0.01 * 3.001) << number << ", " << i;
  }
  const Values end = weights_.read().values;
  const auto moved = [&](Index i) { return end[i] - start[i] * std::pow(1 - 0.01 * 0.1, kSteps); };
  EXPECT_LT(std::abs(moved(0)), 0.05) << "without a gradient, the signs cancel";
  EXPECT_LT(moved(1), -0.15) << "with one, it learns";
  EXPECT_LT(moved(SignPacket::kElements), -2);
}

LOCKSTEP_FOR_EACH_BACK_END(OneBitAdam);

}  // namespace
}  // namespace lockstep::testing
