#pragma once

#include <string>

#include "model/settings.hpp"

namespace lockstep::model {

// One of llama.cpp's architectures: what it computes, and how it wants a GGUF file's tensors. An export takes
// the first that computes the model, whichever family lists it. Unless it says otherwise, it is Qwen2.
struct GgufArchitecture {
  enum class Has { never, optionally, always };

  std::string name;

  // A model must have these. rms stands for rms_1p too, and GELU's tanh forms for the exact ones.
  NormKind norm = NormKind::rms;
  NormPlacement norm_placement = NormPlacement::pre;
  QkNorm qk_norm = QkNorm::none;
  Activation activation = Activation::swiglu;
  Positions positions = Positions::rotary;
  LayerPattern rotary_layers;
  bool router_normalises = true;

  // It may have these.
  Index most_layers = 512;
  bool groups_queries = true;
  bool any_head_size = false;  // or else the heads together are as wide as the stream
  bool any_rotary_share = false;
  bool any_rotary_layers = false;
  bool parallel_residual = false;
  bool rotary_divisors = false;  // a table with one for each pair, which serves any fixed scaling
  bool longrope = false;         // two such tables
  Has qkv_bias = Has::optionally;
  Has other_biases = Has::never;
  Has output_matrix = Has::optionally;
  Has experts = Has::never;  // in all layers, with a softmax router and without biases
  Has attention_cap = Has::never;
  Has logit_cap = Has::never;
  Has window = Has::never;
  bool window_theta = false;   // layers with a window may rotate with another base
  bool scales_windows = true;  // and their rotation is scaled as that of the others

  // Without keys for the four multipliers, a model's are folded into its weights.
  bool multipliers = false;
  bool scales_embedding = false;     // by the root of the stream's width
  Index layers_scaled_by_width = 0;  // at this depth, scores are divided by the root of hidden / heads

  bool fuses_qkv = false;
  bool fuses_gate = false;      // its rows come before those of `up`
  bool adjacent_pairs = false;  // elements 2i and 2i + 1 of a head rotate together
  bool sinks = false;
};

}  // namespace lockstep::model
