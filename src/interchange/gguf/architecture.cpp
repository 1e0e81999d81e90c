#include "interchange/gguf/architecture.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/error.hpp"
#include "core/math.hpp"
#include "model/transformer.hpp"

namespace lockstep::interchange::gguf {
namespace {

using model::Activation;
using model::NormKind;
using model::RotaryScaling;
using model::Settings;

// The keys whose values an architecture does not compute.
class Lacks {
 public:
  void unless(bool is_computed, const char* key) {
    if (!is_computed && std::ranges::count(keys, key) == 0) keys.emplace_back(key);
  }

  std::vector<std::string> keys;
};

bool allows(Has has, bool is_used) { return has != (is_used ? Has::never : Has::always); }

std::vector<bool> by_layer(const Settings& settings, const model::LayerPattern& pattern) {
  std::vector<bool> flags(settings.layers);
  for (Index layer = 0; layer < settings.layers; ++layer) flags[layer] = model::holds_for(pattern, layer);
  return flags;
}

Activation with_tanh(Activation activation) {
  if (activation == Activation::gelu) return Activation::gelu_tanh;
  return activation == Activation::geglu ? Activation::geglu_tanh : activation;
}

// A dynamic scaling does nothing within the original context.
bool is_scaled(const Settings& settings) {
  return settings.is_rotary_scaled() && (settings.rotary_scaling != RotaryScaling::dynamic ||
                                         settings.max_positions > settings.rotary_original_positions);
}

// llama.cpp reads none of YaRN's other parameters.
bool is_usual_yarn(const Settings& settings) {
  return settings.rotary_scaling == RotaryScaling::yarn && settings.yarn_beta_fast == 32 &&
         settings.yarn_beta_slow == 1 && settings.yarn_truncate;
}

// The factor on the sines and cosines, beyond the one that llama.cpp derives for YaRN.
float extra_magnitude(const Settings& settings) {
  return static_cast<float>(settings.rotary_multiplier /
                            (is_usual_yarn(settings) ? 1 + 0.1 * math::log(settings.rotary_factor) : 1));
}

double window_theta(const Settings& settings) {
  return settings.window_rotary_theta > 0 ? settings.window_rotary_theta : settings.rotary_theta;
}

void check_layers(const Settings& settings, const Architecture& theirs, Lacks& lacks) {
  lacks.unless((settings.norm == NormKind::layer) == (theirs.norm == NormKind::layer), "model.norm");
  lacks.unless(settings.norm_placement == theirs.norm_placement, "model.norm_placement");
  lacks.unless(settings.qk_norm == theirs.qk_norm, "model.qk_norm");
  lacks.unless(!settings.delta.is_used(), "model.delta_layers");
  lacks.unless(!settings.attention_gate, "model.attention_gate");
  lacks.unless(!settings.attention_sinks, "model.attention_sinks");
  lacks.unless(with_tanh(settings.activation) == theirs.activation, "model.activation");
  lacks.unless(settings.positions == theirs.positions, "model.positions");
  lacks.unless(settings.layers <= theirs.most_layers, "model.layers");
  lacks.unless(theirs.groups_queries || settings.kv_heads == settings.heads, "model.kv_heads");
  lacks.unless(theirs.any_head_size || settings.query_width() == settings.hidden, "model.head_size");
  lacks.unless(theirs.parallel_residual || !settings.parallel_residual, "model.parallel_residual");
  // A bias that it demands can be zeros, and an output matrix a copy of the token table.
  lacks.unless(
      theirs.other_biases != Has::never || !(settings.has_attention_out_bias() || settings.has_mlp_biases()),
      "model.biases");
  lacks.unless(theirs.output_matrix != Has::never || settings.tied, "model.tied");
  lacks.unless(allows(theirs.attention_cap, settings.attention_cap > 0), "model.attention_cap");
  lacks.unless(allows(theirs.logit_cap, settings.logit_cap > 0), "model.logit_cap");
}

void check_experts(const Settings& settings, const Architecture& theirs, Lacks& lacks) {
  const model::ExpertSettings& experts = settings.experts;
  lacks.unless(allows(theirs.experts, experts.count > 0), "model.experts");
  if (experts.count == 0) return;
  lacks.unless(settings.sparse_layers() == settings.layers, "model.expert_layers");
  lacks.unless(experts.scores == model::RouterScores::softmax, "model.router");
  lacks.unless(experts.normalises == theirs.router_normalises, "model.router_normalises");
  lacks.unless(!experts.has_router_bias, "model.router_bias");
  lacks.unless(!experts.has_balance_bias, "model.balance_bias");
  lacks.unless(!settings.has_mlp_biases(), "model.biases");
}

void check_rotation(const Settings& settings, const Architecture& theirs, Lacks& lacks) {
  lacks.unless(theirs.any_rotary_share || settings.rotary_width() == settings.head_size,
               "model.rotary_share");
  lacks.unless(theirs.any_rotary_layers ||
                   by_layer(settings, settings.rotary_layers) == by_layer(settings, theirs.rotary_layers),
               "model.rotary_layers");
  if (!is_scaled(settings)) return;
  lacks.unless(settings.rotary_scaling != RotaryScaling::dynamic, "model.rotary_scaling");
  if (rotary_tables(settings, theirs) != RotaryTables::short_and_long || theirs.longrope) return;
  if (settings.rotary_scaling != RotaryScaling::yarn) return lacks.unless(false, "model.rotary_scaling");
  lacks.unless(settings.yarn_beta_fast == 32, "model.yarn_beta_fast");
  lacks.unless(settings.yarn_beta_slow == 1, "model.yarn_beta_slow");
  lacks.unless(settings.yarn_truncate, "model.yarn_truncate");
}

void check_window(const Settings& settings, const Architecture& theirs, Lacks& lacks) {
  if (settings.window == 0) return;
  lacks.unless(theirs.window != Has::never || settings.window >= settings.max_positions, "model.window");
  lacks.unless(theirs.window_theta || window_theta(settings) == settings.rotary_theta,
               "model.window_rotary_theta");
  if (!is_scaled(settings)) return;
  lacks.unless(theirs.scales_windows == (settings.window_rotary_theta == 0), "model.window_rotary_theta");
  // Gemma 3's windows are spared the scaling, but not that factor.
  lacks.unless(theirs.scales_windows || !theirs.window_theta || extra_magnitude(settings) == 1,
               "model.rotary_multiplier");
}

// The family's own, then those that other families have, the best known first, and then their relatives.
std::vector<const Architecture*> candidates_for(const model::Family& own) {
  const model::Family usual = model::transformer("", "");
  if (own.build != usual.build || own.layer != usual.layer) return {};
  std::vector<std::pair<std::tuple<bool, bool, bool>, const Architecture*>> ranked;
  for (const model::Family& family : model::all_families()) {
    for (const Architecture& theirs : family.gguf)
      ranked.push_back({{&theirs != family.gguf.data(), &family != &own, !family.parent.empty()}, &theirs});
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& each) { return each.first; });
  std::vector<const Architecture*> candidates(ranked.size());
  std::ranges::transform(ranked, candidates.begin(), [](const auto& each) { return each.second; });
  return candidates;
}

void describe_rotation(const Settings& settings, const Architecture& theirs, Metadata& metadata,
                       Caveats& caveats) {
  const std::string rope = theirs.name + ".rope.";
  metadata.count(rope + "dimension_count", settings.rotary_width());
  metadata.real(rope + "freq_base", settings.rotary_theta);
  if (theirs.window_theta) metadata.real(rope + "freq_base_swa", window_theta(settings));
  if (theirs.any_rotary_layers)
    metadata.list(theirs.name + ".attention.rope_pattern", by_layer(settings, settings.rotary_layers));
  if (!is_scaled(settings)) return;

  const RotaryTables tables = rotary_tables(settings, theirs);
  if (tables == RotaryTables::none) {
    metadata.text(rope + "scaling.type", is_usual_yarn(settings) ? "yarn" : "linear");
    metadata.real(rope + "scaling.factor", settings.rotary_factor);
  }
  if (tables == RotaryTables::short_and_long) metadata.text(rope + "scaling.type", "longrope");
  if (settings.rotary_scaling != RotaryScaling::linear)
    metadata.count(rope + "scaling.original_context_length", settings.rotary_original_positions);
  if (extra_magnitude(settings) != 1) metadata.real(rope + "scaling.attn_factor", extra_magnitude(settings));
  if (settings.rotary_scaling == RotaryScaling::longrope &&
      settings.longrope_short != settings.longrope_long) {
    caveats.push_back(fmt::format(
        "llama.cpp chooses LongRoPE's factors by the size of its context, and not by a text's length; for "
        "texts of up to {0} tokens, give it --ctx-size {0}",
        settings.rotary_original_positions));
  }
}

void describe_window(const Settings& settings, const Architecture& theirs, Metadata& metadata) {
  const bool has_window = settings.window > 0;
  if (theirs.window == Has::never || (theirs.window == Has::optionally && !has_window)) return;
  const std::string key = theirs.name + ".attention.sliding_window";
  metadata.count(key, has_window ? settings.window : settings.max_positions);
  metadata.list(key + "_pattern",
                by_layer(settings, has_window ? settings.window_layers : model::LayerPattern()));
}

}  // namespace

const Architecture& choose_architecture(const input::ModelShape& shape) {
  const Settings& settings = shape.settings;
  std::vector<std::pair<std::size_t, std::string>> unmet;  // with the number of settings
  for (const Architecture* theirs : candidates_for(*settings.family)) {
    Lacks lacks;
    check_layers(settings, *theirs, lacks);
    check_experts(settings, *theirs, lacks);
    if (settings.positions == model::Positions::rotary) check_rotation(settings, *theirs, lacks);
    check_window(settings, *theirs, lacks);
    if (lacks.keys.empty()) return *theirs;
    for (std::string& key : lacks.keys) key += " = " + shape.values.at(key);
    unmet.emplace_back(lacks.keys.size(),
                       fmt::format("{} lacks {}", theirs->name, fmt::join(lacks.keys, ", ")));
  }
  if (unmet.empty()) {
    throw InputError(
        fmt::format("{} is a {} model, whose layers llama.cpp does not have; leave out --format gguf",
                    shape.source, settings.family->name));
  }
  const auto nearest = std::ranges::min_element(unmet, {}, [](const auto& each) { return each.first; });
  throw InputError(fmt::format(
      "no architecture of llama.cpp computes {}: {}{}; leave out --format gguf, or train with other values",
      shape.source, unmet.front().second, nearest == unmet.begin() ? "" : "; " + nearest->second));
}

RotaryTables rotary_tables(const Settings& settings, const Architecture& theirs) {
  if (!is_scaled(settings) || settings.rotary_scaling == RotaryScaling::linear || is_usual_yarn(settings))
    return RotaryTables::none;
  const bool takes_one = theirs.rotary_divisors && settings.rotary_scaling != RotaryScaling::longrope;
  return takes_one ? RotaryTables::one : RotaryTables::short_and_long;
}

void describe_model(const Settings& settings, const Architecture& theirs, Metadata& metadata,
                    Caveats& caveats) {
  const auto key = [&](const char* name) { return theirs.name + '.' + name; };
  metadata.count(key("vocab_size"), settings.vocabulary);
  metadata.count(key("context_length"), settings.max_positions);
  metadata.count(key("block_count"), settings.layers);
  metadata.count(key("embedding_length"), settings.hidden);
  const model::ExpertSettings& experts = settings.experts;
  metadata.count(key("feed_forward_length"), experts.count > 0 ? experts.hidden : settings.ffn_hidden);
  if (experts.count > 0) {
    metadata.count(key("expert_count"), experts.count);
    metadata.count(key("expert_used_count"), experts.per_token);
    metadata.count(key("expert_feed_forward_length"), experts.hidden);
  }
  metadata.count(key("attention.head_count"), settings.heads);
  metadata.count(key("attention.head_count_kv"), settings.kv_heads);
  metadata.count(key("attention.key_length"), settings.head_size);
  metadata.count(key("attention.value_length"), settings.head_size);
  metadata.real(key(theirs.norm == NormKind::layer ? "attention.layer_norm_epsilon"
                                                   : "attention.layer_norm_rms_epsilon"),
                settings.norm_epsilon);
  if (theirs.parallel_residual) metadata.flag(key("use_parallel_residual"), settings.parallel_residual);
  if (settings.attention_cap > 0) metadata.real(key("attn_logit_softcapping"), settings.attention_cap);
  if (settings.logit_cap > 0) metadata.real(key("final_logit_softcapping"), settings.logit_cap);
  if (theirs.multipliers) {
    metadata.real(key("embedding_scale"), settings.embedding_scale());
    metadata.real(key("attention.scale"), settings.scoring().scale_for(settings.head_size));
    metadata.real(key("residual_scale"), settings.residual_multiplier);
    metadata.real(key("logit_scale"), settings.logit_divisor);
  }
  if (settings.positions == model::Positions::rotary) describe_rotation(settings, theirs, metadata, caveats);
  describe_window(settings, theirs, metadata);
  if (settings.activation != theirs.activation)
    caveats.emplace_back("llama.cpp computes the exact GELU by its tanh form, which is up to 0.0005 away");
}

}  // namespace lockstep::interchange::gguf
