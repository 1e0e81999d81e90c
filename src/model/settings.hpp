#pragma once

#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"
#include "model/families/convnet.hpp"
#include "ops/operands.hpp"

namespace lockstep::model {

struct Family;
// A layer norm has a bias, and an RMS norm has none. The last multiplies by 1 + its gain.
enum class NormKind { layer, rms, rms_1p };
// Of a branch's input, of its output, or both.
enum class NormPlacement { pre, post, both };
// Queries and keys are normalised head by head, or over all heads.
enum class QkNorm { none, head, whole };
using Activation = ops::Activation;
enum class Positions { learned, rotary };
// Which of a block's matrices have one.
enum class Biases { all, none, qkv, attention, mlp };

enum class RotaryScaling { llama3, linear, dynamic, yarn, longrope };

// Ones and zeros that repeat over the layers. An empty one holds for all.
using LayerPattern = std::vector<Index>;
inline bool holds_for(const LayerPattern& pattern, Index layer) {
  return pattern.empty() || pattern[layer % std::ssize(pattern)] != 0;
}

// The gated delta rule, which some layers have in attention's place.
struct DeltaSettings {
  LayerPattern layers = {0};
  Index key_heads{}, value_heads{};
  Index key_size{}, value_size{};
  Index convolution{};  // its taps

  bool is_used() const { return layers != LayerPattern{0}; }
};

// [lora]
struct LoraSettings {
  Index rank = 0;  // 0: no adapters
  double alpha{};
  double dropout{};
  std::vector<std::string> targets;

  float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
};

enum class RouterScores { softmax, sigmoid };
// The loads that the balance loss pools.
enum class BalanceOver { layer, model };

struct ExpertSettings {
  Index count = 0;  // 0: the model is dense
  Index per_token{};
  Index hidden{};
  LayerPattern layers;
  RouterScores scores{};
  bool normalises{};
  bool has_router_bias{};
  bool has_balance_bias{};
  // Of [train].
  double balance_loss{};
  BalanceOver balance_over{};
  double z_loss{};
};

// [model]. The defaults and ranges of all settings are declared in src/input.
struct Settings {
  const Family* family = nullptr;
  Index layers{};
  Index hidden{};
  Index heads{};
  Index kv_heads{};
  Index head_size{};
  Index ffn_hidden{};
  Index sequence = 1;     // a sample's targets: one for each token, or an image's label
  Index max_positions{};  // the rows of a position table, and the longest context
  Index vocabulary{};
  NormKind norm{};
  Activation activation{};
  Positions positions{};
  double rotary_theta{};
  double rotary_share{};  // of each head, from its start
  LayerPattern rotary_layers;
  RotaryScaling rotary_scaling{};
  double rotary_factor = 1;
  double rotary_low_frequency{};
  double rotary_high_frequency{};
  Index rotary_original_positions{};
  double yarn_beta_fast{}, yarn_beta_slow{};
  bool yarn_truncate{};
  std::vector<double> longrope_short, longrope_long;  // a divisor for each pair
  double rotary_multiplier = 1;                       // of the sines and cosines
  Index window{};                                     // 0: none
  LayerPattern window_layers;
  double window_rotary_theta{};  // 0: layers with a window rotate as the others do
  NormPlacement norm_placement{};
  QkNorm qk_norm{};
  bool attention_gate{};
  bool attention_sinks{};
  DeltaSettings delta;
  bool parallel_residual{};         // all branches of a block read its input
  double embedding_multiplier = 1;  // 0: the root of `hidden`
  double attention_multiplier{};    // 0: the inverse root of `head_size`
  double residual_multiplier = 1;
  double logit_divisor = 1;
  double attention_cap{}, logit_cap{};  // 0: none
  Index padding_id = -1;
  Biases biases{};
  bool tied{};                 // the output matrix is the token table
  double dropout{};            // after the embedding and each branch, or each hidden linear layer
  double attention_dropout{};  // on the attention probabilities
  double init_std{};
  double norm_epsilon{};
  ExpertSettings experts;
  LoraSettings lora;
  ConvnetSettings convnet;  // whose family has none of the above but `sequence` and `dropout`
  std::map<std::string, double, std::less<>> own_keys;  // Family::keys
  std::vector<std::string> freeze;                      // patterns over the tensors' names
  std::optional<Precision> frozen_weights;              // the quantised type of frozen matrices

  // The value of one of those, as in own("model.bottleneck").
  double own(std::string_view key) const;
  Index query_width() const { return heads * head_size; }
  Index kv_width() const { return kv_heads * head_size; }
  Index gate_width() const { return attention_gate ? query_width() : 0; }
  // The rows of attention's first matrix: the gates with the queries, the keys, and the values.
  std::array<Range, 3> qkv_rows() const {
    const Index keys = gate_width() + query_width();
    return {{{0, keys}, {keys, keys + kv_width()}, {keys + kv_width(), keys + 2 * kv_width()}}};
  }
  Index rotary_width() const { return static_cast<Index>(static_cast<double>(head_size) * rotary_share); }
  bool is_rotary_scaled() const {
    return rotary_factor != 1 || rotary_multiplier != 1 || !longrope_long.empty();
  }
  // Whether the frequencies depend on a sequence's length.
  bool rotates_by_length() const {
    return rotary_scaling == RotaryScaling::longrope ||
           (rotary_scaling == RotaryScaling::dynamic && rotary_factor != 1);
  }
  double embedding_scale() const {
    return embedding_multiplier > 0 ? embedding_multiplier : std::sqrt(hidden);
  }
  ops::Scoring scoring() const {
    return {static_cast<float>(attention_multiplier), static_cast<float>(attention_cap), window};
  }
  bool has_experts_in(Index layer) const { return experts.count > 0 && holds_for(experts.layers, layer); }
  Index sparse_layers() const {
    Index count = 0;
    for (Index layer = 0; layer < layers; ++layer) count += has_experts_in(layer) ? 1 : 0;
    return count;
  }
  bool gated() const { return ops::is_gated(activation); }
  bool has_qkv_bias() const { return biases == Biases::qkv || has_attention_out_bias(); }
  bool has_attention_out_bias() const { return biases == Biases::all || biases == Biases::attention; }
  bool has_mlp_biases() const { return biases == Biases::all || biases == Biases::mlp; }
};

}  // namespace lockstep::model
