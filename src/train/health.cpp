#include "train/health.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "core/quantity.hpp"
#include "store/run_files.hpp"

namespace lockstep::train {
namespace {

// A mean of few steps may be low by chance, so it counts as up to twice as high.
double allowing_for_noise(double mean, Index steps) {
  return mean * (2 - static_cast<double>(std::min(steps, kRecentSteps)) / kRecentSteps);
}

// A running mean wanders by less than the jitter of single steps.
double highest_sound_mean(const store::LossRecord& record) {
  return 1.1 * allowing_for_noise(record.lowest, record.lowest_steps) + record.jitter_at_lowest + 0.05;
}

}  // namespace

void add_loss(store::LossRecord& record, double loss, double harmless) {
  ++record.steps;
  record.skipped_in_a_row = 0;
  const auto window = static_cast<double>(std::min(record.steps, kRecentSteps));
  record.recent += (loss - record.recent) / window;
  if (record.steps > 1) record.jitter += (std::abs(loss - record.last) - record.jitter) / window;
  record.last = loss;
  if (record.steps == 1 || allowing_for_noise(record.recent, record.steps) <
                               allowing_for_noise(record.lowest, record.lowest_steps)) {
    record.lowest = std::max(record.recent, harmless);
    record.lowest_steps = record.steps;
    record.jitter_at_lowest = record.jitter;
  }
}

// Overfitting raises it too, but not past 13, which is worse than a guess among 400,000 tokens, and in
// DPO means odds of as many to one for the rejected reply.
void add_validation(store::LossRecord& record, double loss) {
  record.validation_is_lost = !(loss <= 2 * std::max(record.recent, 6.0) + 1);
}

void forget_level(store::LossRecord& record, Precision precision) {
  if (health_of(record, precision) == Health::sound) record = {};
}

bool is_sound_loss(const store::LossRecord& record, double loss) {
  return loss <= highest_sound_mean(record) + 3 * record.jitter_at_lowest;
}

Health health_of(const store::LossRecord& record, Precision precision) {
  const double lowest = allowing_for_noise(record.lowest, record.lowest_steps);
  // In fp16, overflows are how the loss scale finds its level.
  const Index skipped = precision == Precision::fp16 ? 0 : record.skipped_in_a_row;
  if (record.recent > 2 * lowest + 1 || skipped > 1 || record.validation_is_lost) return Health::diverged;
  return record.recent <= highest_sound_mean(record) && skipped == 0 ? Health::sound : Health::risen;
}

std::string describe_trouble(const store::LossRecord& record) {
  if (record.validation_is_lost) return "the validation loss is worse than guessing";
  if (record.skipped_in_a_row > 0)
    return fmt::format("the loss or the gradient was not finite in the last {}",
                       counted(record.skipped_in_a_row, "step"));
  return fmt::format("the loss has risen from {:.3g} to {:.3g}", record.lowest, record.recent);
}

std::string describe_way_back(const std::string& run_dir, const store::Retention& retention) {
  if (retention.healthy == 0) return "No checkpoint was saved while the run was healthy";
  return fmt::format(
      "The last healthy checkpoint, of step {}, is kept until there is another: `lockstep branch {} NEW_DIR` "
      "goes "
      "on from it, with any keys that you change",
      retention.healthy, store::checkpoint_path(run_dir, retention.healthy).string());
}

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
