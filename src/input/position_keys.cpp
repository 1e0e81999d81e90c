// The [model] keys that say where a token is, and how far it looks back.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "core/error.hpp"
#include "core/math.hpp"
#include "input/sections.hpp"

namespace lockstep::input {
namespace {

using model::RotaryScaling;

// Only Llama 3's has a usual one.
Index usual_original_positions(const model::Settings& model) {
  if (model.rotary_scaling == RotaryScaling::llama3) return 8192;
  throw SettingError("model.rotary_scaling",
                     "needs model.rotary_original_positions; give the context that the model had before");
}

double usual_rotary_multiplier(const model::Settings& model) {
  if (model.rotary_scaling == RotaryScaling::yarn) return 1 + 0.1 * math::log(model.rotary_factor);
  return std::sqrt(1 + math::log(model.rotary_factor) /
                           math::log(std::max(static_cast<double>(model.rotary_original_positions), 2.0)));
}

void check_learned(const model::Settings& model) {
  for (const auto& [key, changed] : {std::pair{"model.rotary_theta", model.rotary_theta != 10000},
                                     {"model.rotary_share", model.rotary_share != 1},
                                     {"model.rotary_layers", model.rotary_layers != model::LayerPattern{1}},
                                     {"model.rotary_scaling", model.rotary_scaling != RotaryScaling::llama3},
                                     {"model.rotary_factor", model.rotary_factor != 1},
                                     {"model.window_rotary_theta", model.window_rotary_theta != 0}}) {
    if (changed)
      throw SettingError(key,
                         "has no effect on learned positions; remove it, or set model.positions = rotary");
  }
}

void check_rotary(const model::Settings& model) {
  constexpr Index kWidest = 2 * ops::Rotation::kMostPairs;
  const Index width = model.rotary_width();
  if (model.rotary_share == 1 && width % 2 != 0) {
    throw SettingError(
        "model.head_size",
        fmt::format("is odd, and rotary positions turn pairs of elements; use an even size, such as {}",
                    width + 1));
  }
  if (width == 0 || width % 2 != 0 || width > kWidest) {
    throw SettingError(
        model.rotary_share == 1 ? "model.head_size" : "model.rotary_share",
        fmt::format("leaves {} of a head's {} elements to rotary positions, which turn pairs; choose "
                    "model.head_size and model.rotary_share so that it is an even number from 2 to {}",
                    width, model.head_size, kWidest));
  }
  if (model.rotary_scaling == RotaryScaling::llama3 &&
      model.rotary_high_frequency <= model.rotary_low_frequency) {
    throw SettingError(
        "model.rotary_high_frequency",
        fmt::format("is not above model.rotary_low_frequency = {}; raise it", model.rotary_low_frequency));
  }
  if (model.rotary_scaling == RotaryScaling::yarn && model.rotary_theta == 1)
    throw SettingError("model.rotary_theta",
                       "gives all pairs one frequency, and YaRN tells them apart by it; raise it");
  if (model.window_rotary_theta > 0 && model.window_rotary_theta < 1)
    throw SettingError("model.window_rotary_theta", "is below 1; use a base such as 10000, or 0");
  if (model.rotary_scaling != RotaryScaling::longrope) return;
  for (const auto& [key, count] : {std::pair{"model.longrope_short", std::ssize(model.longrope_short)},
                                   {"model.longrope_long", std::ssize(model.longrope_long)}}) {
    if (count != width / 2)
      throw SettingError(
          key, fmt::format("has {} numbers; give one for each of the {} pairs that turn", count, width / 2));
  }
}

}  // namespace

std::vector<Key> position_keys(Targets& targets) {
  using enum OnResume;
  using enum RotaryScaling;
  model::Settings& model = targets.job.model;
  const auto scaled_by = [&](std::string_view names, const std::vector<RotaryScaling>& scalings) -> Scope {
    return {names,
            [&model, scalings, is_text = texts(targets).holds] {
              return is_text() && std::ranges::count(scalings, model.rotary_scaling) > 0;
            },
            "model.rotary_scaling"};
  };
  const Scope has_window{"models with a window", [&] { return model.window > 0; }, "model.window"};
  const Range pairs{1, ops::Rotation::kMostPairs};

  // clang-format off
  return only_for(texts(targets), {
    {"model.window", count(model.window, 0, kMostPositions), is("0"), guarded,
     "A query sees this many keys, its own included; 0: all before it."},
    {"model.window_layers", layer_pattern(model.window_layers, model.layers), is("1"), guarded,
     "The layers that have the window, as in 1,1,1,0.", {}, has_window},
    {"model.window_rotary_theta", real(model.window_rotary_theta, 0, 1e12), is("0"), guarded,
     "Those layers rotate with this base, unscaled; 0: as the other layers do.", {}, has_window},
    {"model.positions", choice(model.positions, {"learned", "rotary"}), by_family(), fixed,
     "A table that is added to the embedding, or a rotation of queries and keys."},
    {"model.rotary_layers", layer_pattern(model.rotary_layers, model.layers), is("1"), fixed,
     "The layers that rotate."},
    {"model.rotary_theta", real(model.rotary_theta, 1, 1e12), is("10000"), guarded,
     "The base of the rotary frequencies."},
    {"model.rotary_share", real(model.rotary_share, 0, 1), is("1"), fixed,
     "The share of each head, from its start, that rotates."},
    {"model.rotary_scaling", choice(model.rotary_scaling, {"llama3", "linear", "dynamic", "yarn", "longrope"}),
     is("llama3"), guarded,
     "How model.rotary_factor stretches the context, as in transformers."},
    {"model.rotary_factor", real(model.rotary_factor, 1, 1e6), is("1"), guarded,
     "By how much; 1: not at all."},
    {"model.rotary_original_positions", count(model.rotary_original_positions, 1, kMostPositions),
     {Default::Kind::computed, "8192 for llama3", [&] { return fmt::to_string(usual_original_positions(model)); }}, guarded,
     "The context that the model had before scaling.",
     {}, scaled_by("llama3, dynamic, yarn and longrope", {llama3, dynamic, yarn, longrope})},
    {"model.rotary_low_frequency", real(model.rotary_low_frequency, 0, 1e6), is("1"), guarded,
     "Frequencies with fewer turns than this in the original context are scaled in full.",
     {}, scaled_by("llama3", {llama3})},
    {"model.rotary_high_frequency", real(model.rotary_high_frequency, 0, 1e6), is("4"), guarded,
     "Frequencies with more turns than this in the original context are not scaled.",
     {}, scaled_by("llama3", {llama3})},
    {"model.yarn_beta_slow", real(model.yarn_beta_slow, 1e-6, 1e6), is("1"), guarded,
     "As model.rotary_low_frequency.", {}, scaled_by("yarn", {yarn})},
    {"model.yarn_beta_fast", real(model.yarn_beta_fast, 1e-6, 1e6), is("32"), guarded,
     "As model.rotary_high_frequency.", {}, scaled_by("yarn", {yarn})},
    {"model.yarn_truncate", flag(model.yarn_truncate), is("true"), guarded,
     "Whether the blend between those two begins and ends on whole pairs.", {}, scaled_by("yarn", {yarn})},
    {"model.longrope_short", reals(model.longrope_short, pairs, 1e-6, 1e6), required(), guarded,
     "What divides each pair's frequency, in a sequence within the original context.",
     {}, scaled_by("longrope", {longrope})},
    {"model.longrope_long", reals(model.longrope_long, pairs, 1e-6, 1e6), required(), guarded,
     "The same in a longer sequence.", {}, scaled_by("longrope", {longrope})},
    {"model.rotary_multiplier", real(model.rotary_multiplier, 1e-3, 1e3),
     follows("model.rotary_factor", [&] { return usual_rotary_multiplier(model); }), guarded,
     "A factor on the sines and cosines: transformers' attention_factor.",
     {}, scaled_by("yarn and longrope", {yarn, longrope})},
  });
  // clang-format on
}

void check_positions(const model::Settings& model) {
  if (model.window_layers == model::LayerPattern{0})
    throw SettingError("model.window_layers", "gives no layer the window; set model.window = 0 instead");
  const auto attends_in_window = [&](Index layer) {
    return model::holds_for(model.window_layers, layer) && !model::holds_for(model.delta.layers, layer);
  };
  if (model.window > 0 && model.delta.is_used() &&
      std::ranges::none_of(std::views::iota(Index{0}, model.layers), attends_in_window))
    throw SettingError("model.window",
                       "is only in layers that have the delta rule, and no attention; remove it");
  model.positions == model::Positions::rotary ? check_rotary(model) : check_learned(model);
}

}  // namespace lockstep::input
