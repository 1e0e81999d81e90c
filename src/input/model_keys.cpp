#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "core/error.hpp"
#include "input/sections.hpp"
#include "ops/operands.hpp"

namespace lockstep::input {
namespace {

constexpr Index kMostLayers = 1 << 10;
constexpr Index kMostHidden = 1 << 17;
constexpr Index kMostHeads = 1 << 10;
constexpr Index kMostSequence = 1 << 22;
constexpr Index kMostPositions = 1 << 24;  // fp32 holds each of them exactly

constexpr double kUsualTheta = 10000;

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

// Every transformer has a default for these.
Default by_family() {
  return follows("model.family", [] { return ""; });
}

Index even_head_size(const model::Settings& model) {
  if (model.hidden % model.heads == 0) return model.hidden / model.heads;
  throw SettingError("model.heads",
                     fmt::format("does not divide model.hidden = {}; use one of {}, or set model.head_size",
                                 model.hidden, divisors(model.hidden, kMostHeads)));
}

// SwiGLU's three matrices get about as many weights as the others' two.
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

void check_learned_positions(const model::Settings& model) {
  for (const auto& [key, changed] : {std::pair{"model.rotary_theta", model.rotary_theta != kUsualTheta},
                                     {"model.rotary_share", model.rotary_share != 1},
                                     {"model.rotary_factor", model.rotary_factor != 1}}) {
    if (changed)
      throw SettingError(key,
                         "has no effect on learned positions; remove it, or set model.positions = rotary");
  }
}

void check_rotary_positions(const model::Settings& model) {
  constexpr Index kWidest = 2 * ops::Rotation::kMostPairs;
  if (const Index width = model.rotary_width(); width == 0 || width % 2 != 0 || width > kWidest) {
    throw SettingError(
        model.rotary_share == 1 ? "model.head_size" : "model.rotary_share",
        fmt::format("leaves {} of a head's {} elements to rotary positions, which turn pairs; choose "
                    "model.head_size and model.rotary_share so that it is an even number from 2 to {}",
                    width, model.head_size, kWidest));
  }
  if (model.rotary_high_frequency <= model.rotary_low_frequency) {
    throw SettingError(
        "model.rotary_high_frequency",
        fmt::format("is not above model.rotary_low_frequency = {}; raise it", model.rotary_low_frequency));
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
     "Start from the weights of a Hugging Face directory, a run or a checkpoint; the shape keys default to theirs."},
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
    {"model.activation", choice(model.activation, {"gelu-tanh", "gelu", "squared-relu", "swiglu"}),
     by_family(), fixed,
     "The feed-forward layer's function. gelu is the exact form; swiglu adds a gate matrix."},
    {"model.ffn_hidden", count(model.ffn_hidden, 1, 4 * kMostHidden),
     follows("4 * model.hidden, or 8/3 with swiglu", [&] { return usual_ffn_hidden(model); }), fixed,
     "Width of the feed-forward layer. SwiGLU's default is rounded down to a multiple of 64."},
    {"model.sequence", count(model.sequence, 1, kMostSequence), required(), fixed,
     "Tokens in a sample."},
    {"model.max_positions", count(model.max_positions, 1, kMostPositions),
     follows("model.sequence", [&] { return model.sequence; }), fixed,
     "The longest context, and the rows of a learned position table; at least model.sequence."},
    {"model.vocabulary", count(model.vocabulary, 1, kMostVocabulary), unset("what the tokenizer needs"), fixed,
     "Rows of the embedding; may exceed what the tokenizer needs."},
    {"model.norm", choice(model.norm, {"layer", "rms"}),
     by_family(), fixed,
     "Layer normalisation, with a bias, or RMSNorm, without."},
    {"model.positions", choice(model.positions, {"learned", "rotary"}),
     by_family(), fixed,
     "A table that is added to the embedding, or a rotation of queries and keys."},
    {"model.rotary_theta", real(model.rotary_theta, 1, 1e12), is("10000"), guarded,
     "The base of the rotary frequencies."},
    {"model.rotary_share", real(model.rotary_share, 0, 1), is("1"), fixed,
     "The share of each head, from its start, that rotates."},
    {"model.rotary_factor", real(model.rotary_factor, 1, 1e6), is("1"), guarded,
     "Llama 3's scaling: the slow frequencies are divided by this; 1: no scaling."},
    {"model.rotary_low_frequency", real(model.rotary_low_frequency, 0, 1e6), is("1"), guarded,
     "Frequencies with fewer turns than this in the original context are scaled in full."},
    {"model.rotary_high_frequency", real(model.rotary_high_frequency, 0, 1e6), is("4"), guarded,
     "Frequencies with more turns than this in the original context are not scaled."},
    {"model.rotary_original_positions", count(model.rotary_original_positions, 1, kMostPositions), is("8192"),
     guarded,
     "The context that the model had before scaling."},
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
  model.positions == model::Positions::rotary ? check_rotary_positions(model)
                                              : check_learned_positions(model);
}

}  // namespace lockstep::input
