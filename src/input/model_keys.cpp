#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "core/error.hpp"
#include "input/sections.hpp"

namespace lockstep::input {
namespace {

constexpr Index kMostHidden = 1 << 17;

Field frozen_weights(std::optional<Precision>& target) {
  return one_of(
      {"stored", name_of(Precision::q8_0), name_of(Precision::q4_0)}, [&target](std::size_t position) {
        target = std::array<std::optional<Precision>, 3>{{{}, Precision::q8_0, Precision::q4_0}}[position];
      });
}

// Also by the name that transformers has for it.
Field family(const model::Family*& target) {
  Words names;
  for (const model::Family& known : model::all_families()) names.push_back(known.name);
  const Field by_name =
      one_of(names, [&target](std::size_t position) { target = &model::all_families()[position]; });
  return {by_name.accepts, [by_name](std::string_view text) {
            for (const model::Family& known : model::all_families()) {
              if (known.architecture.type == text) return by_name.assign(known.name);
            }
            return by_name.assign(text);
          }};
}

Field own_field(const model::OwnKey& key, double& target) {
  if (!key.is_count) return real(target, key.least, key.most);
  const auto whole = std::make_shared<Index>();
  const Field field = count(*whole, std::llround(key.least), std::llround(key.most));
  return {field.accepts, [field, whole, &target](std::string_view text) {
            std::string spelling = field.assign(text);
            target = static_cast<double>(*whole);
            return spelling;
          }};
}

Index even_head_size(const model::Settings& model) {
  if (model.hidden % model.heads == 0) return model.hidden / model.heads;
  throw SettingError("model.heads",
                     fmt::format("does not divide model.hidden = {}; use one of {}, or set model.head_size",
                                 model.hidden, divisors(model.hidden, kMostHeads)));
}

// A gated MLP's three matrices get about as many weights as the others' two.
Index usual_ffn_hidden(const model::Settings& model) {
  constexpr Index kGrain = 64;
  return model.gated() ? std::max(kGrain, 8 * model.hidden / 3 / kGrain * kGrain) : 4 * model.hidden;
}

void check_heads(const model::Settings& model) {
  if (model.heads % model.kv_heads != 0) {
    throw SettingError("model.kv_heads", fmt::format("does not divide model.heads = {}; use one of {}",
                                                     model.heads, divisors(model.heads, kMostHeads)));
  }
  if (model.query_width() > kMostHidden) {
    throw SettingError("model.head_size",
                       fmt::format("times model.heads = {} is more than {}; use at most {}", model.heads,
                                   kMostHidden, kMostHidden / model.heads));
  }
}

}  // namespace

std::vector<Key> model_keys(Targets& targets) {
  using enum OnResume;
  model::Settings& model = targets.job.model;

  // clang-format off
  return {
    {"model.family", family(model.family), is("gpt"), fixed,
     "The kind of model, which sets its layers and the defaults of other keys."},
    {"model.dropout", real(model.dropout, 0, 0.999), is("0"), guarded,
     "Dropout rate after the embedding and after each branch, or after each of a convnet's model.linear."},
    {"model.from", path(targets.job.model_from), unset("random weights"), guarded,
     "Start from the weights of a Hugging Face directory, a run or a checkpoint; the shape keys default to theirs. A config.json gives only a shape."},
    {"model.freeze", patterns(model.freeze), is("none"), fixed,
     "Tensors that are not trained, such as embedding, layers.[0-3], *.bias. A pattern also covers the names under it."},
    {"model.frozen_weights", frozen_weights(model.frozen_weights), is("stored"), guarded,
     "The type in which memory holds the frozen matrices, such as LoRA's base. The run saves model.from's own."},
  };
  // clang-format on
}

std::vector<Key> transformer_keys(Targets& targets) {
  using enum OnResume;
  model::Settings& model = targets.job.model;

  // clang-format off
  return only_for(texts(targets), {
    {"model.layers", count(model.layers, 1, kMostLayers), required(), fixed,
     "Transformer blocks."},
    {"model.hidden", count(model.hidden, 1, kMostHidden), required(), fixed,
     "Width of the residual stream."},
    {"model.heads", count(model.heads, 1, kMostHeads), required(), fixed,
     "Attention heads; must divide model.hidden unless model.head_size is given."},
    {"model.kv_heads", count(model.kv_heads, 1, kMostHeads),
     follows("model.heads", [&] { return model.heads; }), fixed,
     "Heads of keys and values; must divide model.heads. Fewer give grouped-query attention."},
    {"model.head_size", count(model.head_size, 1, kMostHidden),
     follows("model.hidden / model.heads", [&] { return even_head_size(model); }), fixed,
     "Elements in a head."},
    {"model.activation", choice(model.activation, {"gelu-tanh", "gelu", "squared-relu", "swiglu", "geglu-tanh", "geglu", "swiglu-clamped"}),
     by_family(), fixed,
     "The feed-forward layer's function. gelu is the exact form; the last four add a gate matrix."},
    {"model.ffn_hidden", count(model.ffn_hidden, 1, kMostFfnHidden),
     follows("4 * model.hidden, or 8/3 with a gate", [&] { return usual_ffn_hidden(model); }), fixed,
     "Width of the feed-forward layer. With a gate, the default is rounded down to a multiple of 64."},
    {"model.sequence", count(model.sequence, 1, kMostSequence), required(), guarded,
     "Tokens in a sample."},
    {"model.max_positions", count(model.max_positions, 1, kMostPositions),
     follows("model.sequence", [&] { return longest_sequence(targets); }), guarded,
     "The longest context; at least model.sequence, in any phase. With learned positions it is the rows of their table, and fixed."},
    {"model.vocabulary", count(model.vocabulary, 1, kMostVocabulary), unset("what the tokenizer needs"), fixed,
     "Rows of the embedding; may exceed what the tokenizer needs."},
    {"model.norm", choice(model.norm, {"layer", "rms", "rms-1p"}), by_family(), fixed,
     "Layer normalisation, with a bias, or RMSNorm, without. rms-1p multiplies by 1 + its gain."},
    {"model.norm_placement", choice(model.norm_placement, {"pre", "post", "both"}), is("pre"), fixed,
     "Whether a branch's input is normalised, or its output."},
    {"model.qk_norm", choice(model.qk_norm, {"none", "head", "whole"}), is("none"), fixed,
     "A norm of queries and keys before their rotation: of each head, or over all heads."},
    {"model.attention_gate", flag(model.attention_gate), is("false"), fixed,
     "Whether attention's output is multiplied by the sigmoid of a projection of its input."},
    {"model.attention_sinks", flag(model.attention_sinks), is("false"), fixed,
     "Whether each head has a learned score that joins its softmax, and has no value."},
    {"model.parallel_residual", flag(model.parallel_residual), is("false"), fixed,
     "Whether attention and the feed-forward layer both read the block's input."},
    {"model.embedding_multiplier", real(model.embedding_multiplier, 0, 1e4), is("1"), guarded,
     "A factor on the token embeddings; 0: the root of model.hidden."},
    {"model.attention_multiplier", real(model.attention_multiplier, 0, 1e4), is("0"), guarded,
     "The factor on attention's scores; 0: 1 over the root of model.head_size."},
    {"model.residual_multiplier", real(model.residual_multiplier, 1e-4, 1e4), is("1"), guarded,
     "A factor on each branch's output."},
    {"model.logit_divisor", real(model.logit_divisor, 1e-4, 1e4), is("1"), guarded,
     "The logits are divided by this."},
    {"model.attention_cap", real(model.attention_cap, 0, 1e6), is("0"), guarded,
     "A soft cap c on attention's scores, which become c tanh(score / c); 0: none."},
    {"model.logit_cap", real(model.logit_cap, 0, 1e6), is("0"), guarded,
     "The same for the logits."},
    {"model.padding_id", count(model.padding_id, -1, kMostVocabulary), is("-1"), guarded,
     "The token whose embedding gets no gradient from being looked up, as with PyTorch's padding_idx; -1: none."},
    {"model.biases", choice(model.biases, {"all", "none", "qkv", "attention", "mlp"}),
     by_family(), fixed,
     "Which of a block's matrices have a bias; attention is qkv and the attention's output."},
    {"model.tied", flag(model.tied), by_family(), fixed,
     "Whether the output matrix is the embedding's token table."},
    {"model.attention_dropout", real(model.attention_dropout, 0, 0.999),
     follows("model.dropout", [&] { return model.dropout; }), guarded,
     "Dropout rate on the attention probabilities."},
    {"model.init_std", real(model.init_std, 0, 10), is("0.02"), guarded,
     "Standard deviation of the initial weights."},
    {"model.norm_epsilon", real(model.norm_epsilon, 1e-30, 1), is("1e-5"), guarded,
     "Added to the variance, or the mean square, in each norm."},
  });
  // clang-format on
}

// Families that share a key declare it alike.
std::vector<Key> own_keys(Targets& targets) {
  model::Settings& model = targets.job.model;
  std::vector<Key> keys;
  for (const model::Family& family : model::all_families()) {
    for (const model::OwnKey& own : family.keys) {
      if (std::ranges::count(keys, own.name, &Key::name) > 0) continue;
      keys.push_back({.name = own.name,
                      .field = own_field(own, model.own_keys[own.name]),
                      .absent = is(own.absent),
                      .on_resume = OnResume::fixed,
                      .help = own.help,
                      .scope = {family.name, [&model, &own] {
                                  return std::ranges::count(model.family->keys, own.name,
                                                            &model::OwnKey::name) > 0;
                                }}});
    }
  }
  return keys;
}

void check_transformer(const Job& job) {
  const model::Settings& model = job.model;
  check_heads(model);
  if (model.sequence > model.max_positions) {
    throw SettingError(
        "model.sequence",
        fmt::format("is longer than model.max_positions = {0}; use at most {0}", model.max_positions));
  }
  check_positions(model);
  check_experts(job);
  check_delta(model.delta);
}

}  // namespace lockstep::input
