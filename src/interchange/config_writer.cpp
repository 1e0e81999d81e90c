#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <vector>

#include "core/error.hpp"
#include "interchange/config.hpp"

namespace lockstep::interchange {
namespace {

using model::Activation;
using model::Biases;
using nlohmann::json;

// The settings that an architecture needs, and that a model does not have.
class Needs {
 public:
  void check(bool is_met, std::string_view need) {
    if (!is_met) unmet_.push_back(need);
  }
  const std::vector<std::string_view>& unmet() const { return unmet_; }

 private:
  std::vector<std::string_view> unmet_;
};

Needs needs_of_gpt2(const model::Settings& settings) {
  Needs needs;
  needs.check(settings.norm == model::NormKind::layer, "model.norm = layer");
  needs.check(settings.positions == model::Positions::learned, "model.positions = learned");
  needs.check(!settings.gated(), "a model.activation other than swiglu");
  needs.check(settings.biases == Biases::all, "model.biases = all");
  needs.check(settings.kv_heads == settings.heads, "model.kv_heads = model.heads");
  needs.check(settings.query_width() == settings.hidden, "model.head_size = model.hidden / model.heads");
  return needs;
}

Needs needs_of_llama(const model::Settings& settings) {
  Needs needs;
  needs.check(settings.norm == model::NormKind::rms, "model.norm = rms");
  needs.check(settings.positions == model::Positions::rotary, "model.positions = rotary");
  needs.check(settings.rotary_share == 1, "model.rotary_share = 1");
  needs.check(settings.gated(), "model.activation = swiglu");
  return needs;
}

json gpt2_config(const model::Settings& settings) {
  const char* activation = "gelu_new";
  if (settings.activation == Activation::gelu) activation = "gelu";
  if (settings.activation == Activation::squared_relu) activation = "relu2";
  return {{"architectures", {"GPT2LMHeadModel"}},
          {"n_layer", settings.layers},
          {"n_embd", settings.hidden},
          {"n_head", settings.heads},
          {"n_inner", settings.ffn_hidden},
          {"n_positions", settings.max_positions},
          {"activation_function", activation},
          {"layer_norm_epsilon", settings.norm_epsilon},
          {"embd_pdrop", settings.dropout},
          {"resid_pdrop", settings.dropout},
          {"attn_pdrop", settings.attention_dropout}};
}

json llama_family_config(const model::Settings& settings) {
  json config = {{"num_hidden_layers", settings.layers},
                 {"hidden_size", settings.hidden},
                 {"num_attention_heads", settings.heads},
                 {"num_key_value_heads", settings.kv_heads},
                 {"head_dim", settings.head_size},
                 {"intermediate_size", settings.ffn_hidden},
                 {"max_position_embeddings", settings.max_positions},
                 {"hidden_act", "silu"},
                 {"rms_norm_eps", settings.norm_epsilon},
                 {"rope_theta", settings.rotary_theta},
                 {"attention_dropout", settings.attention_dropout}};
  if (settings.rotary_factor != 1) {
    config["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", settings.rotary_factor},
                              {"low_freq_factor", settings.rotary_low_frequency},
                              {"high_freq_factor", settings.rotary_high_frequency},
                              {"original_max_position_embeddings", settings.rotary_original_positions}};
  }
  if (settings.biases == Biases::qkv) {
    config.update({{"architectures", {"Qwen2ForCausalLM"}}, {"use_sliding_window", false}});
  } else {
    config.update({{"architectures", {"LlamaForCausalLM"}},
                   {"attention_bias", settings.has_attention_out_bias()},
                   {"mlp_bias", settings.has_mlp_biases()}});
  }
  return config;
}

}  // namespace

std::string_view name_of(Architecture architecture) {
  constexpr std::array kNames = {"gpt2", "llama", "qwen2"};
  return kNames[static_cast<std::size_t>(architecture)];
}

Architecture architecture_of(const model::Settings& settings) {
  const Needs gpt2 = needs_of_gpt2(settings);
  const Needs llama = needs_of_llama(settings);
  if (gpt2.unmet().empty()) return Architecture::gpt2;
  if (llama.unmet().empty())
    return settings.biases == Biases::qkv ? Architecture::qwen2 : Architecture::llama;
  throw InputError(
      fmt::format("no Hugging Face architecture computes this model: GPT-2 needs {}; Llama and Qwen2 need {}",
                  fmt::join(gpt2.unmet(), ", "), fmt::join(llama.unmet(), ", ")));
}

json write_config(const model::Settings& settings, Precision precision) {
  constexpr std::array kTypes = {"float32", "bfloat16", "float16"};
  const char* type = kTypes[static_cast<std::size_t>(precision)];
  const Architecture architecture = architecture_of(settings);
  if (architecture == Architecture::llama && settings.hidden % settings.heads != 0) {
    throw InputError(
        fmt::format("transformers loads no Llama whose model.heads = {} does not divide model.hidden = {}",
                    settings.heads, settings.hidden));
  }
  json config = architecture == Architecture::gpt2 ? gpt2_config(settings) : llama_family_config(settings);
  config.update({{"model_type", name_of(architecture)},
                 {"vocab_size", settings.vocabulary},
                 {"tie_word_embeddings", settings.tied},
                 {"dtype", type},
                 {"torch_dtype", type}});
  return config;
}

}  // namespace lockstep::interchange
