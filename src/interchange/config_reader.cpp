#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <optional>

#include "interchange/config.hpp"

namespace lockstep::interchange {
namespace {

using nlohmann::json;

// Members of config.json on their way to being [model] keys.
class Translation {
 public:
  explicit Translation(const JsonObject& config) : config_(config) {}

  const std::map<std::string, input::Translated>& keys() const { return keys_; }

  void set(const std::string& key, std::string value, const std::string& because_of = "model_type") {
    keys_["model." + key] = {std::move(value), config_.place_of(because_of)};
  }
  void require(const std::string& key, const JsonObject& object, const std::string& name) {
    keys_["model." + key] = {fmt::to_string(object.number(name)), object.place_of(name)};
  }
  void require(const std::string& key, const std::string& name) { require(key, config_, name); }
  // `absent` is transformers' default, where ours is another.
  void take(const std::string& key, const std::string& name, std::optional<std::string> absent = {}) {
    if (config_.has(name)) return require(key, name);
    if (absent) set(key, *absent, name);
  }

 private:
  const JsonObject& config_;
  std::map<std::string, input::Translated> keys_;
};

void expect(const JsonObject& object, const std::string& name, const json& supported) {
  if (object.has(name) && object.at(name) != supported)
    object.refuse(name, fmt::format("is not supported; use a model that has {}", supported.dump()));
}

void expect_none(const JsonObject& object, const std::string& name, std::string_view kind_of_model) {
  if (!object.at(name).empty())
    object.refuse(name, fmt::format("is not supported; use a model {}", kind_of_model));
}

// What the member's word, or else `absent`, is called here.
std::string translate(const JsonObject& object, const std::string& name, const std::string& absent,
                      const std::map<std::string, std::string>& words) {
  const auto found = words.find(object.word(name, absent));
  if (found != words.end()) return found->second;
  std::vector<std::string> supported;
  supported.reserve(words.size());
  for (const auto& word : words) supported.push_back(word.first);
  object.refuse(name,
                fmt::format("is not supported; use a model with one of {}", fmt::join(supported, ", ")));
}

// The model without its output layer will do, where that layer is tied.
void expect_language_model(const JsonObject& config, const std::string& with_output,
                           const std::string& bare) {
  for (const json& name : config.at("architectures")) {
    if (name != with_output && name != bare)
      config.refuse("architectures", fmt::format("is not supported; use a {}", with_output));
  }
}

void read_gpt2(const JsonObject& config, Translation& keys) {
  expect_language_model(config, "GPT2LMHeadModel", "GPT2Model");
  expect(config, "scale_attn_weights", true);
  expect(config, "scale_attn_by_inverse_layer_idx", false);
  expect(config, "add_cross_attention", false);
  keys.set("family", "gpt");
  // transformers takes Llama's names too, and lets them win.
  const auto either = [&](const char* own, const char* alias) { return config.has(alias) ? alias : own; };
  keys.require("layers", either("n_layer", "num_hidden_layers"));
  keys.require("hidden", either("n_embd", "hidden_size"));
  keys.require("heads", either("n_head", "num_attention_heads"));
  keys.take("ffn_hidden", "n_inner");
  keys.take("sequence", either("n_positions", "max_position_embeddings"), "1024");
  keys.take("max_positions", either("n_positions", "max_position_embeddings"), "1024");
  keys.take("norm_epsilon", "layer_norm_epsilon", "1e-5");
  keys.set("activation", translate(config, "activation_function", "gelu_new",
                                   {{"gelu_new", "gelu-tanh"},
                                    {"gelu_fast", "gelu-tanh"},
                                    {"gelu_pytorch_tanh", "gelu-tanh"},
                                    {"gelu", "gelu"},
                                    {"relu2", "squared-relu"}}));
  keys.set("tied", fmt::to_string(config.flag("tie_word_embeddings", true)));
}

// transformers 4 writes rope_theta and rope_scaling, and 5 gathers them in rope_parameters.
void read_rotary(const JsonObject& config, Translation& keys) {
  const JsonObject rope =
      config.object(config.at("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
  expect(config, "rope_interleaved", false);
  expect(config, "partial_rotary_factor", 1);
  expect(rope, "partial_rotary_factor", 1);
  expect_none(rope, "mrope_section", "for text alone");
  expect_none(rope, "full_attention", "whose layers are all alike");
  keys.take("rotary_theta", "rope_theta", "10000");
  if (rope.has("rope_theta")) keys.require("rotary_theta", rope, "rope_theta");

  const std::string type = translate(rope, rope.has("rope_type") ? "rope_type" : "type", "default",
                                     {{"default", "default"}, {"llama3", "llama3"}});
  if (type == "default") return;
  keys.require("rotary_factor", rope, "factor");
  keys.require("rotary_low_frequency", rope, "low_freq_factor");
  keys.require("rotary_high_frequency", rope, "high_freq_factor");
  const std::string original = "original_max_position_embeddings";
  keys.require("rotary_original_positions", config.has(original) ? config : rope, original);
}

// What Llama and Qwen2 share.
void read_llama_family(const JsonObject& config, Translation& keys, const std::string& usual_positions) {
  keys.set("family", "llama");
  keys.require("layers", "num_hidden_layers");
  keys.require("hidden", "hidden_size");
  keys.require("heads", "num_attention_heads");
  keys.require("ffn_hidden", "intermediate_size");
  keys.take("kv_heads", "num_key_value_heads");
  keys.take("head_size", "head_dim");
  keys.take("sequence", "max_position_embeddings", usual_positions);
  keys.take("max_positions", "max_position_embeddings", usual_positions);
  keys.take("norm_epsilon", "rms_norm_eps", "1e-6");
  keys.set("activation", translate(config, "hidden_act", "silu", {{"silu", "swiglu"}, {"swish", "swiglu"}}));
  keys.set("tied", fmt::to_string(config.flag("tie_word_embeddings", false)));
  read_rotary(config, keys);
}

void read_llama(const JsonObject& config, Translation& keys) {
  expect_language_model(config, "LlamaForCausalLM", "LlamaModel");
  read_llama_family(config, keys, "2048");
  const bool in_mlp = config.flag("mlp_bias", false);
  if (config.flag("attention_bias", false)) {
    keys.set("biases", in_mlp ? "all" : "attention");
  } else {
    keys.set("biases", in_mlp ? "mlp" : "none");
  }
}

void read_qwen2(const JsonObject& config, Translation& keys) {
  expect_language_model(config, "Qwen2ForCausalLM", "Qwen2Model");
  expect(config, "use_sliding_window", false);
  read_llama_family(config, keys, "32768");
  keys.set("biases", "qkv");
}

// transformers' cache follows these for any architecture, and forgets what lies outside a window.
void expect_full_attention(const JsonObject& config, bool reads_window, Index context) {
  for (const json& type : config.at("layer_types")) {
    if (type != "full_attention")
      config.refuse("layer_types", R"(is not supported; use a model with "full_attention" in all layers)");
  }
  expect_none(config, "kv_sharing_modes", "whose layers have keys and values of their own");
  if (!reads_window || config.has("layer_types")) return;
  for (const char* window : {"sliding_window", "attention_chunk_size"}) {
    if (config.has(window) && config.number(window) < static_cast<double>(context))
      config.refuse(window, "is not supported; remove it if the model attends to its whole context");
  }
}

}  // namespace

input::ModelShape read_config(const JsonObject& config, const std::string& source) {
  Translation keys(config);
  const std::string type = config.word("model_type", "");
  if (type == name_of(Architecture::gpt2)) {
    read_gpt2(config, keys);
  } else if (type == name_of(Architecture::llama)) {
    read_llama(config, keys);
  } else if (type == name_of(Architecture::qwen2)) {
    read_qwen2(config, keys);
  } else {
    config.refuse("model_type", "must be gpt2, llama or qwen2: no other architecture is supported");
  }
  expect_none(config, "quantization_config", "with fp32, bf16 or fp16 weights");
  expect_none(config, "auto_map", "that needs no code of its own");
  expect_none(config, "pruned_heads", "with all its heads");
  expect_none(config, "per_layer_config", "whose layers are all alike");
  expect_none(config, "configuration_files", "that config.json itself describes");
  expect_none(config, "transformers_weights", "whose weights have the usual file names");
  expect(config, "is_causal", true);
  expect(config, "is_encoder_decoder", false);
  keys.require("vocabulary", "vocab_size");
  input::ModelShape shape = input::settle_shape(source, keys.keys());
  // Qwen2 has a switch for its window.
  expect_full_attention(config, type != name_of(Architecture::qwen2), shape.settings.max_positions);
  return shape;
}

}  // namespace lockstep::interchange
