// Phi-3 and Phi-4 (Abdin et al., 2024): a Llama that is stored with fused matrices, often with LongRoPE.
#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

void map_phi3(ConfigMap& config) {
  const ConfigMap::Rotary rotary{
      .share = "partial_rotary_factor",
      .scalings = {{"default", ""}, {"longrope", "longrope"}, {"su", "longrope"}, {"yarn", "longrope"}},
      .original_positions = "4096"};
  map_usual_config(config, {.positions = "4096", .epsilon = "1e-5", .padding_id = "32000", .rotary = rotary});
  config.real("model.dropout", "resid_pdrop");
  config.windows({"0"});
}

// It checks the number of LongRoPE's factors against hidden / heads.
std::string lack_of_phi3(const Settings& settings) {
  if (settings.longrope_long.empty() || settings.head_size == settings.hidden / settings.heads) return "";
  return "model.head_size = model.hidden / model.heads";
}

}  // namespace

Family phi3() {
  Family family = llama_variant("phi3", "Phi-3", "Phi3");
  Architecture& theirs = family.architecture;
  theirs.map_config = map_phi3;
  theirs.find_lack = lack_of_phi3;
  theirs.modules["attention.qkv"] = {"self_attn.qkv_proj"};
  theirs.modules["mlp.gate"] = theirs.modules["mlp.up"] = {"mlp.gate_up_proj"};
  theirs.is_published_with_code = true;
  family.gguf = {
      {.name = "phi3", .any_rotary_share = true, .longrope = true, .fuses_qkv = true, .fuses_gate = true}};
  return family;
}

}  // namespace lockstep::model::families
