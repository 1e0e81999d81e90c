#include "model/transformer.hpp"

#include <fmt/core.h>

#include <array>
#include <utility>

#include "core/quantity.hpp"
#include "model/layers/units.hpp"

namespace lockstep::model {
namespace {

std::string describe_heads(const Settings& settings) {
  std::string text = counted(settings.heads, "head");
  if (settings.query_width() != settings.hidden) text += fmt::format(" of size {}", settings.head_size);
  if (settings.kv_heads != settings.heads)
    text += fmt::format(" ({} for keys and values)", settings.kv_heads);
  return text;
}

std::string describe_positions(const Settings& settings) {
  if (settings.positions == Positions::learned) return counted(settings.max_positions, "learned position");
  std::string text = fmt::format("rotary positions (theta {}", settings.rotary_theta);
  if (settings.rotary_share != 1) text += fmt::format(", share {}", settings.rotary_share);
  if (settings.rotary_factor != 1) text += fmt::format(", factor {}", settings.rotary_factor);
  return text + ")";
}

std::string describe_shape(const Settings& settings) {
  return fmt::format("{}, hidden {}, {}, sequence {}, vocabulary {}", counted(settings.layers, "layer"),
                     settings.hidden, describe_heads(settings), settings.sequence, settings.vocabulary);
}

std::string describe_layers(const Settings& settings) {
  constexpr std::array kActivations = {"GELU (tanh)", "GELU", "squared ReLU", "SwiGLU"};
  constexpr std::array kBiases = {"biases", "no biases", "QKV biases", "attention biases", "MLP biases"};
  return fmt::format("{}, {}, {} of width {}, {}, {} output",
                     settings.norm == NormKind::rms ? "RMS norm" : "layer norm", describe_positions(settings),
                     kActivations[static_cast<int>(settings.activation)], settings.ffn_hidden,
                     kBiases[static_cast<int>(settings.biases)], settings.tied ? "tied" : "untied");
}

void build_transformer(Builder& builder) {
  const Settings& settings = builder.settings;
  const Table tokens = add_table(builder, "embedding.tokens", settings.vocabulary, /*is_divided=*/true);
  builder.add<Embedding>(tokens);
  for (Index layer = 0; layer < settings.layers; ++layer) {
    const GroupId group = builder.model.parameters.begin_group();
    builder.add<Block>(group, settings.family->layer(builder, "layers." + std::to_string(layer), layer));
  }
  builder.add<Head>(tokens);
  builder.model.layers = settings.layers;
}

Branches attention_and_mlp(const Builder& builder, const std::string& name, Index /*number*/) {
  Branches branches;
  branches.push_back(std::make_unique<Attention>(builder, name + ".attention"));
  branches.push_back(std::make_unique<Mlp>(builder, name + ".mlp"));
  return branches;
}

}  // namespace

Family transformer(std::string name, std::string title) {
  return {.name = std::move(name),
          .title = std::move(title),
          .objective = &objectives::next_token(),
          .defaults = {{"model.norm", "rms"},
                       {"model.positions", "rotary"},
                       {"model.activation", "swiglu"},
                       {"model.biases", "none"},
                       {"model.tied", "false"}},
          .build = build_transformer,
          .layer = attention_and_mlp,
          .describe_shape = describe_shape,
          .describe_layers = describe_layers,
          .size_key = "model.hidden",
          .architecture = {
              .layer = attention_and_mlp,
              .prefix = "model.",
              .layers = "layers.",
              .modules = {{"embedding.tokens", {"embed_tokens"}},
                          {"attention_norm", {"input_layernorm"}},
                          {"attention.qkv", {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},
                          {"attention.out", {"self_attn.o_proj"}},
                          {"mlp_norm", {"post_attention_layernorm"}},
                          {"mlp.gate", {"mlp.gate_proj"}},
                          {"mlp.up", {"mlp.up_proj"}},
                          {"mlp.down", {"mlp.down_proj"}},
                          {"final_norm", {"norm"}}},
              .buffers = {"rotary_emb.inv_freq"}}};
}

void map_usual_config(ConfigMap& config, const std::string& positions) {
  config.count("model.layers", {"num_hidden_layers"}, ConfigMap::kRequired);
  config.count("model.hidden", {"hidden_size"}, ConfigMap::kRequired);
  config.count("model.heads", {"num_attention_heads"}, ConfigMap::kRequired);
  config.count("model.ffn_hidden", {"intermediate_size"}, ConfigMap::kRequired);
  config.count("model.kv_heads", {"num_key_value_heads"});
  config.count("model.head_size", {"head_dim"});
  config.count("model.max_positions", {"max_position_embeddings"}, positions);
  config.real("model.norm_epsilon", "rms_norm_eps", "1e-6");
  config.real("model.attention_dropout", "attention_dropout");
  config.word("model.activation", "hidden_act", {{"silu", "swiglu"}, {"swish", "swiglu"}});
  config.rotary();
}

}  // namespace lockstep::model
