#include "model/transformer.hpp"

#include <fmt/core.h>

#include <array>
#include <utility>

#include "core/quantity.hpp"
#include "model/layers/delta_net.hpp"
#include "model/layers/experts.hpp"
#include "model/layers/head.hpp"

namespace lockstep::model {
namespace {

std::string describe_heads(const Settings& settings) {
  std::string text = counted(settings.heads, "head");
  if (settings.query_width() != settings.hidden) text += fmt::format(" of size {}", settings.head_size);
  if (settings.kv_heads != settings.heads)
    text += fmt::format(" ({} for keys and values)", settings.kv_heads);
  return text;
}

std::string in_layers(const Settings& settings, const LayerPattern& pattern) {
  Index count = 0;
  for (Index layer = 0; layer < settings.layers; ++layer) count += holds_for(pattern, layer) ? 1 : 0;
  return count == settings.layers ? "" : " in " + counted(count, "layer");
}

std::string describe_positions(const Settings& settings) {
  if (settings.positions == Positions::learned) return counted(settings.max_positions, "learned position");
  std::string text = fmt::format("rotary positions (theta {}", settings.rotary_theta);
  if (settings.rotary_share != 1) text += fmt::format(", share {}", settings.rotary_share);
  constexpr std::array kScalings = {"", "linear ", "dynamic ", "YaRN ", "LongRoPE "};
  if (settings.is_rotary_scaled())
    text += fmt::format(", {}factor {}", kScalings[static_cast<int>(settings.rotary_scaling)],
                        settings.rotary_factor);
  return text + ")" + in_layers(settings, settings.rotary_layers);
}

std::string describe_width(const Settings& settings) {
  const ExpertSettings& experts = settings.experts;
  if (experts.count == 0) return fmt::format("of width {}", settings.ffn_hidden);
  std::string text = fmt::format("in {} of {} of width {}", experts.per_token,
                                 counted(experts.count, "expert"), experts.hidden);
  if (settings.sparse_layers() == settings.layers) return text;
  return text + fmt::format("{} and of width {} in the others", in_layers(settings, experts.layers),
                            settings.ffn_hidden);
}

std::string describe_shape(const Settings& settings) {
  return fmt::format("{}, hidden {}, {}, sequence {}, vocabulary {}", counted(settings.layers, "layer"),
                     settings.hidden, describe_heads(settings), settings.sequence, settings.vocabulary);
}

std::string describe_layers(const Settings& settings) {
  constexpr std::array kPlacements = {"", " after each branch", " around each branch"};
  constexpr std::array kActivations = {"GELU (tanh)",  "GELU",  "squared ReLU",  "SwiGLU",
                                       "GeGLU (tanh)", "GeGLU", "clamped SwiGLU"};
  constexpr std::array kBiases = {"biases", "no biases", "QKV biases", "attention biases", "MLP biases"};
  std::string text = fmt::format(
      "{} norm{}{}, {}, {} {}, {}, {} output", settings.norm == NormKind::layer ? "layer" : "RMS",
      kPlacements[static_cast<int>(settings.norm_placement)],
      settings.qk_norm == QkNorm::none ? "" : " and on queries and keys", describe_positions(settings),
      kActivations[static_cast<int>(settings.activation)], describe_width(settings),
      kBiases[static_cast<int>(settings.biases)], settings.tied ? "tied" : "untied");
  if (settings.window > 0)
    text += fmt::format(", a window of {}{}", settings.window, in_layers(settings, settings.window_layers));
  if (settings.window > 0 && settings.window_rotary_theta > 0)
    text += fmt::format(" (theta {} there)", settings.window_rotary_theta);
  if (settings.attention_gate) text += ", gated attention";
  if (settings.attention_sinks) text += ", attention sinks";
  if (settings.delta.is_used()) text += ", the delta rule" + in_layers(settings, settings.delta.layers);
  if (settings.parallel_residual) text += ", parallel branches";
  return text;
}

// With the patterns resolved, so that a layer need not know its number.
Settings settings_of_layer(Settings settings, Index layer) {
  if (!holds_for(settings.rotary_layers, layer)) settings.rotary_share = 0;
  if (!holds_for(settings.window_layers, layer)) settings.window = 0;
  if (settings.window > 0 && settings.window_rotary_theta > 0) {
    settings.rotary_theta = settings.window_rotary_theta;
    settings.rotary_scaling = RotaryScaling::linear;
    settings.rotary_factor = settings.rotary_multiplier = 1;
    settings.longrope_long.clear();
  }
  return settings;
}

void build_transformer(Builder& builder) {
  const Settings& settings = builder.settings;
  const Table tokens = add_table(builder, "embedding.tokens", settings.vocabulary, /*is_divided=*/true);
  builder.model.parameters[tokens.weight].coarsest = Precision::q4_0;
  builder.add<Embedding>(tokens);
  for (Index layer = 0; layer < settings.layers; ++layer) {
    const GroupId group = builder.model.parameters.begin_group();
    Builder of_layer = builder;
    of_layer.settings = settings_of_layer(settings, layer);
    of_layer.is_in_block = true;
    builder.add<Block>(group, settings.family->layer(of_layer, "layers." + std::to_string(layer), layer));
  }
  builder.add<Head>(tokens);
  builder.model.layers = settings.layers;
}

Branches attention_and_mlp(const Builder& builder, const std::string& name, Index number) {
  Branches branches;
  if (holds_for(builder.settings.delta.layers, number)) {
    branches.push_back(std::make_unique<DeltaNet>(builder, name + ".delta"));
  } else {
    branches.push_back(std::make_unique<Attention>(builder, name + ".attention"));
  }
  if (builder.settings.has_experts_in(number)) {
    branches.push_back(std::make_unique<Experts>(builder, name + ".mlp", number));
  } else {
    branches.push_back(std::make_unique<Mlp>(builder, name + ".mlp"));
  }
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
                          {"attention.q_norm", {"self_attn.q_norm"}},
                          {"attention.k_norm", {"self_attn.k_norm"}},
                          {"attention.out", {"self_attn.o_proj"}},
                          {"attention.sinks", {"self_attn.sinks"}},
                          {"delta_norm", {"input_layernorm"}},
                          {"delta.qkv", {"linear_attn.in_proj_qkv"}},
                          {"delta.gate", {"linear_attn.in_proj_z"}},
                          {"delta.beta", {"linear_attn.in_proj_b"}},
                          {"delta.decay", {"linear_attn.in_proj_a"}},
                          {"delta.convolution", {"linear_attn.conv1d"}},
                          {"delta.a_log", {"linear_attn.A_log"}},
                          {"delta.dt_bias", {"linear_attn.dt_bias"}},
                          {"delta.norm", {"linear_attn.norm"}},
                          {"delta.out", {"linear_attn.out_proj"}},
                          {"mlp_norm", {"post_attention_layernorm"}},
                          {"mlp.gate", {"mlp.gate_proj"}},
                          {"mlp.up", {"mlp.up_proj"}},
                          {"mlp.down", {"mlp.down_proj"}},
                          {"mlp.router", {"mlp.gate"}},
                          {"mlp.experts.*.gate", {"mlp.experts.*.gate_proj"}},
                          {"mlp.experts.*.up", {"mlp.experts.*.up_proj"}},
                          {"mlp.experts.*.down", {"mlp.experts.*.down_proj"}},
                          {"final_norm", {"norm"}}},
              .buffers = {"rotary_emb.inv_freq"}}};
}

Family llama_variant(const std::string& name, std::string title, const std::string& stem) {
  Family family = transformer(name, std::move(title));
  family.parent = "llama";
  family.architecture.type = name;
  family.architecture.classes = {stem + "ForCausalLM", stem + "Model"};
  return family;
}

Family sparse_variant(const std::string& name, std::string title, const std::string& stem) {
  Family family = llama_variant(name, std::move(title), stem);
  family.defaults["model.experts"] = "8";
  family.defaults["model.router_normalises"] = "true";
  family.architecture.find_lack = lack_of_experts;
  return family;
}

void map_usual_config(ConfigMap& config, const UsualConfig& usual) {
  config.count("model.layers", {"num_hidden_layers"}, ConfigMap::kRequired);
  config.count("model.hidden", {"hidden_size"}, ConfigMap::kRequired);
  config.count("model.heads", {"num_attention_heads"}, usual.heads);
  config.count("model.vocabulary", {"vocab_size"}, usual.vocabulary);
  config.count("model.ffn_hidden", {"intermediate_size"}, ConfigMap::kRequired);
  config.count("model.kv_heads", {"num_key_value_heads"}, usual.kv_heads);
  config.count("model.head_size", {"head_dim"}, usual.head_size);
  config.count("model.max_positions", {"max_position_embeddings"}, usual.positions);
  config.count("model.padding_id", {"pad_token_id"}, usual.padding_id);
  config.real("model.norm_epsilon", "rms_norm_eps", usual.epsilon);
  config.real("model.attention_dropout", "attention_dropout");
  config.word("model.activation", usual.activation_member,
              {{"silu", "swiglu"},
               {"swish", "swiglu"},
               {"gelu_pytorch_tanh", "geglu-tanh"},
               {"gelu_new", "geglu-tanh"},
               {"gelu", "geglu"}});
  config.rotary(usual.rotary);
}

void map_experts(ConfigMap& config, const ConfigMap::Strings& count, const std::string& width,
                 const std::string& absent_width) {
  config.count("model.experts", count);
  config.count("model.experts_per_token", {"num_experts_per_tok"});
  config.count("model.expert_hidden", {width}, absent_width);
}

void map_multipliers(ConfigMap& config) {
  config.real("model.embedding_multiplier", "embedding_multiplier");
  config.real("model.attention_multiplier", "attention_multiplier", "1");
  config.real("model.residual_multiplier", "residual_multiplier");
  config.real("model.logit_divisor", "logits_scaling");
}

void map_plain_activation(ConfigMap& config, const std::string& name) {
  config.word("model.activation", name,
              {{"gelu_new", "gelu-tanh"},
               {"gelu_fast", "gelu-tanh"},
               {"gelu_pytorch_tanh", "gelu-tanh"},
               {"gelu", "gelu"},
               {"relu2", "squared-relu"}});
}

std::string lack_of_even_heads(const Settings& settings) {
  if (settings.hidden % settings.heads == 0) return "";
  return fmt::format("other heads, since model.heads = {} does not divide model.hidden = {}", settings.heads,
                     settings.hidden);
}

std::string lack_of_experts(const Settings& settings) { return settings.experts.count > 0 ? "" : "experts"; }

}  // namespace lockstep::model
