#include "interchange/tensor_names.hpp"

#include <algorithm>
#include <array>

#include "model/model.hpp"

namespace lockstep::interchange {
namespace {

struct Names {
  std::string_view ours;
  std::string_view gpt2;
  std::string_view llama;  // and Qwen2
};

constexpr Names kPrefix = {"", "transformer.", "model."};
constexpr Names kLayers = {"layers.", "h.", "layers."};
constexpr Names kFused = {"attention.qkv", "attn.c_attn", "self_attn."};
constexpr std::array<Names, 10> kModules = {{{"embedding.tokens", "wte", "embed_tokens"},
                                             {"embedding.positions", "wpe", ""},
                                             {"attention_norm", "ln_1", "input_layernorm"},
                                             kFused,
                                             {"attention.out", "attn.c_proj", "self_attn.o_proj"},
                                             {"mlp_norm", "ln_2", "post_attention_layernorm"},
                                             {"mlp.gate", "", "mlp.gate_proj"},
                                             {"mlp.up", "mlp.c_fc", "mlp.up_proj"},
                                             {"mlp.down", "mlp.c_proj", "mlp.down_proj"},
                                             {"final_norm", "ln_f", "norm"}}};

// layers.3.mlp.up.weight has the layer "3.", the module "mlp.up" and the kind ".weight".
struct Parts {
  std::string layer;
  std::string module;
  std::string kind = ".weight";
};

Parts parts_of(std::string name) {
  Parts parts;
  if (name.starts_with(kLayers.ours)) {
    name.erase(0, kLayers.ours.size());
    parts.layer = name.substr(0, name.find('.') + 1);
    name.erase(0, parts.layer.size());
  }
  if (name.ends_with(".bias")) parts.kind = ".bias";
  if (name.ends_with(parts.kind)) name.resize(name.size() - parts.kind.size());
  parts.module = name;
  return parts;
}

void add_counterparts(const model::Parameter& parameter, const model::Settings& settings, bool is_gpt2,
                      std::vector<Counterpart>& all) {
  const auto theirs = [&](const Names& names) { return std::string(is_gpt2 ? names.gpt2 : names.llama); };
  const Parts parts = parts_of(parameter.name);
  const Index rows = parameter.shape.front();
  const bool is_vector = parameter.shape.size() == 1;
  const auto add = [&](std::string name, Range range) {
    all.push_back({std::move(name), parameter.name, range, parameter.size() / rows, is_vector,
                   /*is_transposed=*/is_gpt2 && !is_vector && !parts.layer.empty()});
  };
  if (parts.module == "output") return add(kOutputName, {0, rows});

  const auto module = std::ranges::find(kModules, parts.module, &Names::ours) - kModules.begin();
  const std::string stem = theirs(kPrefix) + (parts.layer.empty() ? "" : theirs(kLayers) + parts.layer) +
                           theirs(kModules.at(module));
  if (is_gpt2 || parts.module != kFused.ours) return add(stem + parts.kind, {0, rows});

  const Index queries = settings.query_width();
  const Index keys = settings.kv_width();
  add(stem + "q_proj" + parts.kind, {0, queries});
  add(stem + "k_proj" + parts.kind, {queries, queries + keys});
  add(stem + "v_proj" + parts.kind, {queries + keys, rows});
}

}  // namespace

std::vector<Index> Counterpart::shape() const {
  if (is_vector) return {rows.size()};
  if (is_transposed) return {cols, rows.size()};
  return {rows.size(), cols};
}

model::ParameterList parameters_of(const model::Settings& settings) {
  return model::make_model(settings, 1, Precision::fp32, RandomKey(0)).parameters;
}

std::vector<Counterpart> counterparts(const model::Settings& settings) {
  const bool is_gpt2 = architecture_of(settings) == Architecture::gpt2;
  const model::ParameterList parameters = parameters_of(settings);
  std::vector<Counterpart> all;
  for (model::ParameterId id = 0; id < parameters.count(); ++id)
    add_counterparts(parameters[id], settings, is_gpt2, all);
  return all;
}

std::string without_prefix(const std::string& name) {
  for (const std::string_view prefix : {kPrefix.gpt2, kPrefix.llama}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

bool is_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

}  // namespace lockstep::interchange
