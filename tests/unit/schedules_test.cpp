// Learning rates, loss scales and batch sizes against the values of Megatron-DeepSpeed and DeepSpeed.
#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "core/random.hpp"
#include "optim/loss_scale.hpp"
#include "optim/settings.hpp"
#include "plan/batch_sizes.hpp"

namespace lockstep::testing {
namespace {

using nlohmann::json;

json upstream(const std::string& name) {
  return json::parse(std::ifstream(LOCKSTEP_SOURCE_DIR "/tests/data/megatron/" + name));
}

optim::Settings settings_of_deepspeed_case(const json& known) {
  const json& given = known["params"];
  const bool logarithmic = given.value("warmup_type", "log") == "log";
  optim::Settings settings{
      .lr = known["optimizer_lr"],
      .warmup = logarithmic ? optim::Warmup::deepspeed_log : optim::Warmup::deepspeed_linear,
      .warmup_steps = given["warmup_num_steps"],
      .decay_steps = given.value("total_num_steps", 0)};
  if (known["type"] == "WarmupCosineLR") {
    settings.schedule = optim::Decay::cosine;
    settings.warmup_start_lr = settings.lr * given.value("warmup_min_ratio", 0.0);
    settings.min_lr = settings.lr * given.value("cos_min_ratio", 1e-4);
    return settings;
  }
  const bool decays = known["type"] == "WarmupDecayLR";
  settings.schedule = decays ? optim::Decay::linear : optim::Decay::constant;
  settings.lr = given.value("warmup_max_lr", decays ? 1e-3 : settings.lr);
  settings.min_lr = settings.warmup_start_lr = given.value("warmup_min_lr", 0.0);
  return settings;
}

TEST(Schedules, AreDeepSpeeds) {
  const json cases = upstream("lr.json")["deepspeed"];
  ASSERT_EQ(cases.size(), 7);
  for (const json& known : cases) {
    const optim::Settings settings = settings_of_deepspeed_case(known);
    for (std::size_t i = 0; i < known["lr"].size(); ++i) {
      const double rate = known["lr"][i];
      EXPECT_NEAR(optim::learning_rate(settings, {known["updates_done"][i]}), rate, 1e-12 * rate)
          << known["type"] << known["params"] << i;
    }
  }
}

using optim::Decay;
using optim::DecayShape;

optim::Settings schedule(Decay decay, Index end, std::optional<Index> cooldown = {}, Index warmup = 10) {
  return {.lr = 1,
          .min_lr = 0.1,
          .schedule = decay,
          .warmup_steps = warmup,
          .decay_steps = end,
          .cooldown_steps = cooldown,
          .smooth_changes = true};
}

double rate(const optim::Settings& settings, Index updates) {
  return optim::learning_rate(settings, {updates, 4 * updates});
}

optim::Settings after(const optim::Settings& before, Index updates, optim::Settings now) {
  now.handover = optim::hand_over(before, now, {updates, 4 * updates}, now.decay_steps > before.decay_steps);
  return now;
}

TEST(Schedules, WsdIsStableUntilItsCooldownInStepsOrSamples) {
  const std::pair<DecayShape, double> quarters[] = {{DecayShape::cosine, 0.5 + std::sqrt(0.125)},
                                                    {DecayShape::linear, 0.75},
                                                    {DecayShape::one_minus_sqrt, 0.5}};
  optim::Settings in_samples = schedule(Decay::wsd, 1, {}, 0);
  in_samples.warmup_samples = 40;
  in_samples.decay_samples = 400;
  in_samples.cooldown_samples = 80;
  for (optim::Settings wsd : {schedule(Decay::wsd, 100), schedule(Decay::wsd, 100, 20), in_samples}) {
    for (const auto& [shape, height] : quarters) {
      wsd.cooldown_shape = shape;
      const std::pair<Index, double> rates[] = {
          {0, 0}, {5, 0.5}, {10, 1}, {80, 1}, {85, 0.1 + 0.9 * height}, {100, 0.1}, {101, 0.1}};
      for (const auto& [updates, expected] : rates)
        EXPECT_NEAR(rate(wsd, updates), expected, 1e-15) << updates;
    }
  }
}

TEST(Schedules, AnyChangeGoesOnFromTheCurrentRateAndEndsWhereTheNewOneDoes) {
  std::vector<optim::Settings> all;
  for (const Decay decay :
       {Decay::constant, Decay::linear, Decay::cosine, Decay::inverse_square_root, Decay::wsd}) {
    for (const Index end : {600, 1000, 1500}) {
      for (const Index warmup : {0, 50, 100}) all.push_back(schedule(decay, end, {}, warmup));
    }
  }
  for (const optim::Settings& first : all) {
    for (const optim::Settings& second : all) {
      for (const Index at : {30, 500, 900, 1000}) {
        const optim::Settings now = after(first, at, second);
        ASSERT_NEAR(rate(now, at), rate(first, at), 1e-15);
        ASSERT_EQ(after(now, at + 7, second).handover, now.handover);
        ASSERT_NEAR(rate(after(now, at + 7, first), at + 7), rate(now, at + 7), 1e-15);
        for (const Index step : {at, at + 1, at + 20, at + 99}) {
          const double own_jump =
              rate(second, step) - rate(second, step + 1);  // where an inverse square root ends
          ASSERT_NEAR(rate(now, step + 1), rate(now, step), std::max(0.034, own_jump));
        }
        ASSERT_NEAR(rate(now, 1500), rate(second, 1500), 1e-15);
      }
    }
  }
}

TEST(Schedules, ADecayBeginsAtTheCurrentRateAndAnExtendedRunRises) {
  const optim::Settings linear = schedule(Decay::linear, 100);
  EXPECT_DOUBLE_EQ(rate(after(schedule(Decay::constant, 100), 80, linear), 90), 0.55);
  // A cooldown from 0.5 on, in a run that ends later than it would have.
  EXPECT_DOUBLE_EQ(rate(after(linear, 60, schedule(Decay::wsd, 120, 60)), 90), 0.3);

  optim::Settings longer = schedule(Decay::linear, 190);
  EXPECT_DOUBLE_EQ(rate(after(linear, 100, longer), 102), 0.3);
  EXPECT_EQ(rate(after(linear, 100, longer), 110), rate(longer, 110));
  longer.smooth_changes = false;
  EXPECT_EQ(rate(after(linear, 100, longer), 100), rate(longer, 100));

  optim::Settings lower = linear;
  lower.lr = 0.5;
  EXPECT_EQ(rate(after(linear, 50, lower), 50), rate(lower, 50));
}

TEST(LossScale, MovesAsDeepSpeedsUnderZeroAndSurvivesARestartAtEveryStep) {
  const json cases = upstream("loss_scale.json")["cases"];
  ASSERT_EQ(cases.size(), 5);
  for (const json& known : cases) {
    const json& given = known["fp16"];
    const optim::ScaleSettings settings{
        .initial = std::exp2(given["initial_scale_power"].get<double>()),
        .minimum = given.value("min_loss_scale", 1.0),
        .window = given.value("loss_scale_window", 1000),
        .hysteresis = given.value("hysteresis", 2),
        .consecutive_hysteresis = given.value("consecutive_hysteresis", false)};
    const std::set<Index> overflows = known["overflow_steps"];
    json changes = {{0, settings.initial}};
    json aborts_at;
    LossScaleState saved;
    for (Index step = 1; step <= known["steps"] && aborts_at.is_null(); ++step) {
      optim::LossScale scale(settings, Precision::fp16, saved);
      if (!overflows.contains(step)) {
        scale.after_clean_step();
      } else if (!scale.after_overflow()) {
        aborts_at = step;
      }
      saved = scale.state();
      if (saved.scale != changes.back()[1]) changes.push_back({step, saved.scale});
    }
    EXPECT_EQ(changes, known["zero"]["changes"]);
    EXPECT_EQ(aborts_at, known["zero"]["aborts_at"]);
  }
}

TEST(LossScale, AFixedOneSkipsAWindowOfStepsAndOtherPrecisionsNone) {
  const optim::ScaleSettings settings{.fixed = 128, .initial = 4, .minimum = 1, .window = 3, .hysteresis = 1};
  optim::LossScale scale(settings, Precision::fp16, {});
  for (int step = 0; step < 9; ++step) scale.after_clean_step();
  for (int step = 0; step < 3; ++step) EXPECT_TRUE(scale.after_overflow());
  EXPECT_EQ(scale.value(), 128);
  EXPECT_FALSE(scale.after_overflow());

  optim::LossScale none(settings, Precision::bf16, scale.state());
  EXPECT_EQ(none.value(), 1);
  EXPECT_FALSE(none.after_overflow());
}

TEST(BatchSizes, RampUpAsMegatrons) {
  const json known = upstream("indexing.json")["rampup"];
  const json& ramp = known["rampup_batch_size"];
  const plan::BatchSizes sizes(
      {.global_batch = known["global_batch_size"], .rampup = {ramp[0].get<Index>(), ramp[1], ramp[2]}});
  Index samples = 0;
  for (const Index size : known["batch_of_iteration"]) {
    EXPECT_EQ(sizes.after(samples), size);
    samples += size;
  }
  EXPECT_GT(samples, ramp[2]);
}

TEST(BatchSizes, CountAsSteppingThroughThemDoes) {
  for (Index trial = 0; trial < 200; ++trial) {
    const auto draw = [&](Index which, Index most) -> Index {
      return 1 + RandomKey(trial).at(which).bits() % most;
    };
    const Rampup rampup{draw(0, 9), draw(1, 5), draw(2, 900)};
    const plan::BatchSizes sizes(
        {.global_batch = *rampup.start + rampup.increment * draw(3, 7), .rampup = rampup});
    for (Index steps = 0, samples = 0; steps < 150; samples += sizes.after(samples), ++steps) {
      ASSERT_EQ(sizes.samples_in(steps), samples);
      ASSERT_EQ(sizes.steps_in(samples + sizes.after(samples) - 1), steps);
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
