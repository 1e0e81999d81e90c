// GPT-NeoX and Pythia (Black et al., 2022): a GPT with parallel branches, in which a quarter of each head
// rotates.
#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

void map_neox(ConfigMap& config) {
  config.count("model.layers", {"num_hidden_layers"}, ConfigMap::kRequired);
  config.count("model.hidden", {"hidden_size"}, ConfigMap::kRequired);
  config.count("model.heads", {"num_attention_heads"}, ConfigMap::kRequired);
  config.count("model.vocabulary", {"vocab_size"}, ConfigMap::kRequired);
  config.count("model.ffn_hidden", {"intermediate_size"}, ConfigMap::kRequired);
  config.count("model.max_positions", {"max_position_embeddings"}, "2048");
  config.real("model.norm_epsilon", "layer_norm_eps");
  config.real("model.dropout", "hidden_dropout");
  config.real("model.attention_dropout", "attention_dropout");
  map_plain_activation(config, "hidden_act");
  config.flags("model.biases", {"attention_bias"}, {"mlp", "all"});
  config.flags("model.parallel_residual", {"use_parallel_residual"}, {"false", "true"});
  config.rotary({.theta = "rotary_emb_base", .share = "rotary_pct"});
}

}  // namespace

Family gpt_neox() {
  Family family = transformer("gpt_neox", "GPT-NeoX");
  family.parent = "gpt";
  family.defaults["model.norm"] = "layer";
  family.defaults["model.activation"] = "gelu";
  family.defaults["model.biases"] = "all";
  family.defaults["model.rotary_share"] = "0.25";
  family.defaults["model.parallel_residual"] = "true";
  family.architecture = {.type = "gpt_neox",
                         .classes = {"GPTNeoXForCausalLM", "GPTNeoXModel"},
                         .layer = family.layer,
                         .map_config = map_neox,
                         .prefix = "gpt_neox.",
                         .layers = "layers.",
                         .modules = {{"embedding.tokens", {"embed_in"}},
                                     {"attention_norm", {"input_layernorm"}},
                                     {"attention.qkv", {"attention.query_key_value"}},
                                     {"attention.out", {"attention.dense"}},
                                     {"mlp_norm", {"post_attention_layernorm"}},
                                     {"mlp.up", {"mlp.dense_h_to_4h"}},
                                     {"mlp.down", {"mlp.dense_4h_to_h"}},
                                     {"final_norm", {"final_layer_norm"}}},
                         .output = "embed_out",
                         .interleaves_heads = true,
                         .buffers = {".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"}};
  using enum GgufArchitecture::Has;
  family.gguf = {
      {.name = "gptneox",
       .norm = NormKind::layer,
       .activation = Activation::gelu_tanh,
       .any_rotary_share = true,
       .parallel_residual = true,
       .qkv_bias = always,
       .other_biases = always,
       .output_matrix = always,
       .fuses_qkv = true},
      {.name = "nemotron",
       .norm = NormKind::layer,
       .activation = Activation::squared_relu,
       .any_head_size = true,
       .any_rotary_share = true,
       .other_biases = optionally,
       .output_matrix = always},
      {.name = "stablelm", .norm = NormKind::layer, .any_rotary_share = true, .output_matrix = always}};
  return family;
}

}  // namespace lockstep::model::families
