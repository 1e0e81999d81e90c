#pragma once

#include <fmt/format.h>

#include "input/keys.hpp"

// The sections of a parameter file, each declared in a file of its own, and what those files share.
namespace lockstep::input {

// Within the keys' bounds the bytes of a model's state or activations stay below 2^60, a run's tokens below
// 2^63, and a micro-batch's tokens fit an int.
constexpr Index kMostVocabulary = 1 << 24;
constexpr Index kMostFfnHidden = 1 << 19;
constexpr Index kMostLayers = 1 << 10;
constexpr Index kMostHeads = 1 << 10;
constexpr Index kMostPositions = 1 << 24;  // fp32 holds each of them exactly
constexpr Index kMostSequence = 1 << 22;
constexpr Index kMostBatch = 1 << 20;
constexpr Index kMostSteps = 1'000'000'000'000;
constexpr Index kMostRunTokens = 1'000'000'000'000'000'000;

constexpr std::string_view kOtherLengths = "train.epochs or train.samples";

std::vector<Key> model_keys(Targets& targets);
std::vector<Key> transformer_keys(Targets& targets);
std::vector<Key> position_keys(Targets& targets);
std::vector<Key> expert_keys(Targets& targets);
std::vector<Key> delta_keys(Targets& targets);
std::vector<Key> convnet_keys(Targets& targets);
std::vector<Key> own_keys(Targets& targets);
std::vector<Key> lora_keys(Targets& targets);
std::vector<Key> data_keys(Targets& targets);
std::vector<Key> text_keys(Targets& targets);
std::vector<Key> image_keys(Targets& targets);
std::vector<Key> train_keys(Targets& targets);
std::vector<Key> phase_keys(Targets& targets);
std::vector<Key> balance_keys(Targets& targets);
std::vector<Key> optimizer_keys(Targets& targets);
std::vector<Key> layout_keys(Targets& targets);
std::vector<Key> run_keys(Targets& targets);

void check_transformer(const Job& job);
void check_positions(const model::Settings& model);   // a part of check_transformer
void check_experts(const Job& job);                   // likewise
void check_delta(const model::DeltaSettings& delta);  // likewise
void check_convnet(const Job& job);                   // and its data
void check_data(const Job& job);
void check_train(const Job& job);
void check_rampup(const TrainSettings& train);  // a part of check_train
void check_phases(const Job& job);
void check_optimizer(const Job& job);
void check_zero(const Job& job);
void check_parallel(const Job& job);

// Job::phases. Throws SettingError.
std::vector<TrainingPhase> phases_of(const Targets& targets);
Index longest_sequence(const Targets& targets);

Field data_source(data::Source& target);

inline Default required() { return {Default::Kind::required, "required"}; }

inline Default unset(std::string_view meaning = "none") { return {Default::Kind::unset, meaning}; }

inline Default is(std::string_view value) {
  return {Default::Kind::constant, value, [value] { return std::string(value); }};
}

template <class Rule>
Default follows(std::string_view description, Rule rule) {
  return {Default::Kind::follows, description, [rule] { return fmt::to_string(rule()); }};
}

// Every transformer has a default for these.
inline Default by_family() {
  return follows("model.family", [] { return ""; });
}

inline Scope texts(const Targets& targets) {
  return {"language models",
          [&targets] { return targets.job.model.family->data == model::DataKind::tokens; }};
}

inline Scope images(const Targets& targets) {
  return {"convnet", [&targets] { return targets.job.model.family->data == model::DataKind::images; }};
}

inline std::vector<Key> only_for(const Scope& scope, std::vector<Key> keys) {
  for (Key& key : keys) {
    if (!key.scope.holds) key.scope = scope;
  }
  return keys;
}

// Spelled as the shortest pattern that gives these layers, so that equal models have equal text.
Field layer_pattern(model::LayerPattern& target, const Index& layers);

// "1, 2, 3, 6", for a remedy.
std::string divisors(Index number, Index most);

}  // namespace lockstep::input
