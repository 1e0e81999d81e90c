#include "train/diagnosis.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "core/quantity.hpp"

namespace lockstep::train {

std::string describe_gradients(const model::ParameterList& parameters,
                               std::span<const double> squared_norms) {
  const auto lost = [](double square) { return !std::isfinite(square); };
  const auto first = std::find_if(squared_norms.rbegin(), squared_norms.rend(), lost);
  if (first == squared_norms.rend()) return "the gradients are finite";
  const Index others = std::ranges::count_if(squared_norms, lost) - 1;
  return fmt::format("the gradient of {} is not finite{}", parameters[squared_norms.rend() - first - 1].name,
                     others > 0 ? fmt::format(" (nor that of {})", counted(others, "other tensor")) : "");
}

std::string describe_weights(const comm::Communicator& ranks, const model::ParameterList& parameters,
                             const zero::State& state) {
  struct Largest {
    float magnitude;
    model::ParameterId parameter;
  } mine{};
  constexpr Index kPiece = 1 << 16;
  std::vector<float> values;
  for (const zero::OwnedPart& part : state.owned_parts()) {
    for (Index first = 0; first < part.weights.size(); first += kPiece) {
      values.resize(std::min(kPiece, part.weights.size() - first));
      part.weights.read(first, values);
      for (const float value : values) {
        const float magnitude = std::isnan(value) ? std::numeric_limits<float>::infinity() : std::abs(value);
        if (magnitude > mine.magnitude) mine = {magnitude, part.parameter};
      }
    }
  }
  const Largest largest =
      std::ranges::max(ranks.all_gather(mine, "the largest weights"), {}, &Largest::magnitude);
  const std::string& name = parameters[largest.parameter].name;
  return std::isinf(largest.magnitude)
             ? fmt::format("the weights in {} are not finite", name)
             : fmt::format("the largest weight is {:.3g}, in {}", largest.magnitude, name);
}

}  // namespace lockstep::train
