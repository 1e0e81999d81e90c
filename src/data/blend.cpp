#include "data/blend.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "data/settings.hpp"
#include "data/tokens/numpy.hpp"

namespace lockstep::data {
namespace {

double sum_in_order(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

std::vector<double> divided(std::span<const double> values, double divisor) {
  std::vector<double> quotients;
  for (const double value : values) quotients.push_back(value / divisor);
  return quotients;
}

// round(samples * share), for a share in units of 2^-62. Whole numbers keep it exact in the longest run.
Index share_of_first(Index samples, Index share) {
  __extension__ using Wide = __int128;
  return static_cast<Index>((Wide{samples} * share + (Index{1} << 61)) >> 62);
}

Index middle_of(Range parts) { return parts.begin + parts.size() / 2; }

// Each gap between two parts divides one node of a binary tree; left_shares[gap] is what goes left there.
void divide(std::span<const double> weights, Range parts, std::vector<Index>& left_shares) {
  if (parts.size() < 2) return;
  const Index middle = middle_of(parts);
  const double left = sum_in_order(weights.subspan(parts.begin, middle - parts.begin));
  const double right = sum_in_order(weights.subspan(middle, parts.end - middle));
  left_shares[middle] = left > 0 ? static_cast<Index>(std::ldexp(left / (left + right), 62)) : 0;
  divide(weights, {parts.begin, middle}, left_shares);
  divide(weights, {middle, parts.end}, left_shares);
}

void count_leaves(std::span<const Index> left_shares, Range parts, Index samples,
                  std::vector<Index>& counts) {
  if (parts.size() == 1) {
    counts[parts.begin] = samples;
    return;
  }
  const Index middle = middle_of(parts);
  const Index left = share_of_first(samples, left_shares[middle]);
  count_leaves(left_shares, {parts.begin, middle}, left, counts);
  count_leaves(left_shares, {middle, parts.end}, samples - left, counts);
}

// Advances the parts' counts over `samples`, and returns the pick for the last of them.
Pick advance_counts(std::span<const double> shares, Range samples, Index* used) {
  Pick pick;
  for (Index sample = samples.begin; sample < samples.end; ++sample) {
    const auto total = static_cast<double>(std::max<Index>(sample, 1));
    double furthest = -HUGE_VAL;
    for (Index part = 0; part < std::ssize(shares); ++part) {
      const double behind = shares[part] * total - static_cast<double>(used[part]);
      if (behind <= furthest) continue;
      furthest = behind;
      pick.part = part;
    }
    pick.number = used[pick.part]++;
  }
  return pick;
}

}  // namespace

// At each node, the samples that go left are spread as Bresenham spreads a line's steps.
Picker stream_picker(std::span<const double> weights) {
  std::vector<Index> left_shares(weights.size());
  divide(weights, {0, std::ssize(weights)}, left_shares);
  const auto pick = [left_shares](Index sample) {
    Range parts{0, std::ssize(left_shares)};
    while (parts.size() > 1) {
      const Index middle = middle_of(parts);
      const Index went_left = share_of_first(sample, left_shares[middle]);
      const bool goes_left = share_of_first(sample + 1, left_shares[middle]) > went_left;
      parts = goes_left ? Range{parts.begin, middle} : Range{middle, parts.end};
      sample = goes_left ? went_left : sample - went_left;
    }
    return Pick{parts.begin, sample};
  };
  const auto counts = [left_shares](Index samples) {
    std::vector<Index> given(left_shares.size());
    count_leaves(left_shares, {0, std::ssize(given)}, samples, given);
    return given;
  };
  return {pick, counts};
}

Picker megatron_picker(std::span<const double> weights, Index horizon, const IndexMemory& memory) {
  constexpr Index kSamplesPerRow = 1024;
  // Megatron normalises twice, and the last bit decides ties.
  const std::vector<double> once = divided(weights, sum_in_order(weights));
  const std::vector<double> shares = divided(once, numpy::sum(once));
  const Index parts = std::ssize(shares);
  const Index rows = horizon / kSamplesPerRow + 1;

  const auto index = memory(rows * parts * Index{sizeof(Index)}, [&](std::byte* bytes) {
    auto* const used = reinterpret_cast<Index*>(bytes);  // [rows, parts]
    std::fill_n(used, parts, 0);
    for (Index row = 1; row < rows; ++row) {
      std::copy_n(used + (row - 1) * parts, parts, used + row * parts);
      advance_counts(shares, {(row - 1) * kSamplesPerRow, row * kSamplesPerRow}, used + row * parts);
    }
  });
  // Fills `used` with the counts after `samples`, from the last row before them.
  const auto replay = [shares, index, parts, rows](Index samples, Index* used) {
    const Index row = std::min(std::max<Index>(samples - 1, 0) / kSamplesPerRow, rows - 1);
    std::copy_n(reinterpret_cast<const Index*>(index.get()) + row * parts, parts, used);
    return advance_counts(shares, {row * kSamplesPerRow, samples}, used);
  };
  const auto pick = [replay](Index sample) {
    std::array<Index, kMostParts> used{};
    return replay(sample + 1, used.data());
  };
  const auto counts = [replay, parts](Index samples) {
    std::vector<Index> used(parts);
    replay(samples, used.data());
    return used;
  };
  return {pick, counts};
}

std::vector<Index> megatron_requests(std::span<const double> weights, Index requested) {
  constexpr double kMargin = 1.005;
  std::vector<Index> requests;
  for (const double share : divided(weights, sum_in_order(weights)))
    requests.push_back(static_cast<Index>(std::ceil(static_cast<double>(requested) * share * kMargin)));
  return requests;
}

Blend::Blend(Position position, std::vector<std::unique_ptr<Samples>> parts, Picker picker, Index count)
    : position_(std::move(position)),
      parts_(std::move(parts)),
      picker_(std::move(picker)),
      count_(count),
      firsts_(picker_.counts(position_.samples - position_.blend_start)) {
  for (std::size_t at = 0; at < firsts_.size(); ++at) firsts_[at] = position_.blend[at].samples - firsts_[at];
}

void Blend::read(Index number, const Sample& sample) const {
  const Pick pick = picker_.pick(number - position_.blend_start);
  const Samples& part = *parts_[pick.part];
  part.read(reshuffled(firsts_[pick.part] + pick.number, part.count(), position_.blend[pick.part].reshuffles),
            sample);
}

Position Blend::position_after(Index samples) const {
  Position position = position_;
  position.samples = samples;
  const std::vector<Index> given = picker_.counts(samples - position.blend_start);
  for (std::size_t at = 0; at < given.size(); ++at) position.blend[at].samples = firsts_[at] + given[at];
  return position;
}

}  // namespace lockstep::data
