#include "plan/batch_sizes.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace lockstep::plan {
namespace {

constexpr Index kNoLimit = std::numeric_limits<Index>::max();

}  // namespace

Index BatchSizes::after(Index samples) const {
  samples += done_;
  if (!rampup_.start || samples > rampup_.samples) return full_;
  const Index increments = (full_ - *rampup_.start) / rampup_.increment;
  const double samples_per_size = static_cast<double>(rampup_.samples) / increments;
  return *rampup_.start + rampup_.increment * static_cast<Index>(samples / samples_per_size);
}

// One pass for each size, since a ramp can have billions of steps.
BatchSizes::Position BatchSizes::advance(Position limit) const {
  Position at;
  for (;;) {
    const Index size = after(at.samples);
    Index steps = std::min(limit.steps - at.steps, (limit.samples - at.samples) / size);
    if (steps == 0) return at;
    if (size < full_) {
      steps = std::min(steps, rampup_.samples / size + 1);
      while (after(at.samples + (steps - 1) * size) != size) steps = (steps + 1) / 2;
    }
    at = {at.steps + steps, at.samples + steps * size};
  }
}

Index BatchSizes::samples_in(Index steps) const { return advance({steps, kNoLimit}).samples; }

Index BatchSizes::steps_in(Index samples) const { return advance({kNoLimit, samples}).steps; }

Index steps_of(const TrainSettings& train, Index step, Index samples, Index epoch, Index of_blend) {
  const BatchSizes sizes(train, samples);
  if (train.samples)
    return std::max<Index>(step + sizes.steps_in(std::max<Index>(*train.samples - samples, 0)), 1);
  if (!train.epochs) return train.steps;
  const Index wanted = std::llround(std::clamp(*train.epochs * static_cast<double>(epoch), 1.0, 1e18));
  return wanted > of_blend ? step + sizes.steps_in(wanted - of_blend - 1) + 1 : step;
}

}  // namespace lockstep::plan
