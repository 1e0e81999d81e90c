#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/index.hpp"
#include "model/families/convnet.hpp"
#include "ops/activation.hpp"

namespace lockstep::model {

struct Family;
// A layer norm has a bias, and an RMS norm has none.
enum class NormKind { layer, rms };
using Activation = ops::Activation;
enum class Positions { learned, rotary };
// Which of a block's matrices have one.
enum class Biases { all, none, qkv, attention, mlp };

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
  // Llama 3's scaling of the slow frequencies; a factor of 1 changes nothing.
  double rotary_factor{};
  double rotary_low_frequency{};
  double rotary_high_frequency{};
  Index rotary_original_positions{};
  Biases biases{};
  bool tied{};                 // the output matrix is the token table
  double dropout{};            // after the embedding and each branch, or each hidden linear layer
  double attention_dropout{};  // on the attention probabilities
  double init_std{};
  double norm_epsilon{};
  ConvnetSettings convnet;  // whose family has none of the above but `sequence` and `dropout`
  std::map<std::string, double, std::less<>> own_keys;  // Family::keys

  // The value of one of those, as in own("model.bottleneck").
  double own(std::string_view key) const;
  Index query_width() const { return heads * head_size; }
  Index kv_width() const { return kv_heads * head_size; }
  Index rotary_width() const { return static_cast<Index>(static_cast<double>(head_size) * rotary_share); }
  bool gated() const { return activation == Activation::swiglu; }
  bool has_qkv_bias() const { return biases == Biases::qkv || has_attention_out_bias(); }
  bool has_attention_out_bias() const { return biases == Biases::all || biases == Biases::attention; }
  bool has_mlp_biases() const { return biases == Biases::all || biases == Biases::mlp; }
};

}  // namespace lockstep::model
