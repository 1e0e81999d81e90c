// GPT-2 (Radford et al., 2019), which is also Megatron's GPT.
#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

// transformers takes the names of later models too, and lets them win.
void map_gpt2(ConfigMap& config) {
  config.count("model.layers", {"n_layer", "num_hidden_layers"}, ConfigMap::kRequired);
  config.count("model.hidden", {"n_embd", "hidden_size"}, ConfigMap::kRequired);
  config.count("model.heads", {"n_head", "num_attention_heads"}, ConfigMap::kRequired);
  config.count("model.vocabulary", {"vocab_size"}, ConfigMap::kRequired);
  config.count("model.ffn_hidden", {"n_inner"});
  config.count("model.max_positions", {"n_positions", "max_position_embeddings"}, "1024");
  config.real("model.norm_epsilon", "layer_norm_epsilon");
  map_plain_activation(config, "activation_function");
  config.real("model.dropout", "embd_pdrop");
  config.real("model.dropout", "resid_pdrop");
  config.real("model.attention_dropout", "attn_pdrop");
  config.constant("scale_attn_weights", true);
  config.constant("scale_attn_by_inverse_layer_idx", false);
  config.constant("add_cross_attention", false);
}

}  // namespace

Family gpt() {
  Family family = transformer("gpt", "GPT");
  family.defaults = {{"model.norm", "layer"},
                     {"model.positions", "learned"},
                     {"model.activation", "gelu-tanh"},
                     {"model.biases", "all"},
                     {"model.tied", "true"}};
  family.architecture = {.type = "gpt2",
                         .classes = {"GPT2LMHeadModel", "GPT2Model"},
                         .layer = family.layer,
                         .map_config = map_gpt2,
                         .prefix = "transformer.",
                         .layers = "h.",
                         .modules = {{"embedding.tokens", {"wte"}},
                                     {"embedding.positions", {"wpe"}},
                                     {"attention_norm", {"ln_1"}},
                                     {"attention.qkv", {"attn.c_attn"}},
                                     {"attention.out", {"attn.c_proj"}},
                                     {"mlp_norm", {"ln_2"}},
                                     {"mlp.up", {"mlp.c_fc"}},
                                     {"mlp.down", {"mlp.c_proj"}},
                                     {"final_norm", {"ln_f"}}},
                         .transposes_blocks = true,
                         .buffers = {".attn.bias", ".attn.masked_bias"}};
  using enum GgufArchitecture::Has;
  family.gguf = {{.name = "gpt2",
                  .norm = NormKind::layer,
                  .activation = Activation::gelu_tanh,
                  .positions = Positions::learned,
                  .qkv_bias = always,
                  .other_biases = always,
                  .fuses_qkv = true}};
  return family;
}

}  // namespace lockstep::model::families
