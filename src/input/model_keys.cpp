#include "core/error.hpp"
#include "input/sections.hpp"

namespace lockstep::input {
namespace {

constexpr Index kMostLayers = 1 << 10;
constexpr Index kMostHidden = 1 << 17;
constexpr Index kMostHeads = 1 << 10;
constexpr Index kMostSequence = 1 << 22;

}  // namespace

std::vector<Key> model_keys(Targets& targets) {
  using enum OnResume;
  model::Settings& model = targets.job.model;

  // clang-format off
  return {
    {"model.family", choice(model.family, {"gpt"}, {"llama", "qwen2", "convnet"}), is("gpt"), fixed,
     "The architecture."},
    {"model.layers", count(model.layers, 1, kMostLayers), required(), fixed,
     "Transformer blocks."},
    {"model.hidden", count(model.hidden, 1, kMostHidden), required(), fixed,
     "Width of the residual stream."},
    {"model.heads", count(model.heads, 1, kMostHeads), required(), fixed,
     "Attention heads; must divide model.hidden."},
    {"model.ffn_hidden", count(model.ffn_hidden, 1, 4 * kMostHidden),
     follows("4 * model.hidden", [&] { return 4 * model.hidden; }), fixed,
     "Width of the feed-forward layer."},
    {"model.sequence", count(model.sequence, 1, kMostSequence), required(), fixed,
     "Tokens in a sample."},
    {"model.vocabulary", count(model.vocabulary, 1, kMostVocabulary), unset("what the tokenizer needs"), fixed,
     "Rows of the embedding; may exceed what the tokenizer needs."},
    {"model.dropout", real(model.dropout, 0, 0.999), is("0"), guarded,
     "Dropout rate after the embedding and after each branch."},
    {"model.attention_dropout", real(model.attention_dropout, 0, 0.999),
     follows("model.dropout", [&] { return model.dropout; }), guarded,
     "Dropout rate on the attention probabilities."},
    {"model.init_std", real(model.init_std, 0, 10), is("0.02"), guarded,
     "Standard deviation of the initial weights."},
    {"model.norm_epsilon", real(model.norm_epsilon, 1e-30, 1), is("1e-5"), guarded,
     "Added to the variance in layer normalisation."},
    {"model.from", not_supported("remove it to start from random weights"), unset(), free},
  };
  // clang-format on
}

void check_model(const train::Job& job) {
  const model::Settings& model = job.model;
  if (model.hidden % model.heads != 0) {
    throw SettingError("model.heads", fmt::format("does not divide model.hidden = {}; use one of {}",
                                                  model.hidden, divisors(model.hidden, kMostHeads)));
  }
}

}  // namespace lockstep::input
