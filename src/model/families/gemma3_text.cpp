// Gemma 3 (Gemma Team, 2025): Gemma 2 with norms of queries and keys for its caps, and a window in five
// layers of six.
#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

// transformers never applies its attn_logit_softcapping.
void map_gemma3(ConfigMap& config) {
  map_usual_config(config, {.positions = "131072",
                            .heads = "8",
                            .kv_heads = "4",
                            .head_size = "256",
                            .vocabulary = "262208",
                            .padding_id = "0",
                            .activation_member = "hidden_activation",
                            .rotary = {.by_layer_type = true, .window_theta = "rope_local_base_freq"}});
  config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
  config.inverse_root("model.attention_multiplier", "query_pre_attn_scalar", 256);
  config.optional("model.logit_cap", "final_logit_softcapping");
  config.constant("use_bidirectional_attention", false);
  config.windows({"4096", ConfigMap::Windows::Layers::but_every_nth, 6, "sliding_window_pattern"});
}

}  // namespace

Family gemma2();

Family gemma3_text() {
  Family family = gemma2();
  family.name = family.architecture.type = "gemma3_text";
  family.title = "Gemma 3";
  family.architecture.classes = {"Gemma3ForCausalLM", "Gemma3TextModel"};
  family.defaults["model.qk_norm"] = "head";
  family.defaults["model.attention_cap"] = "0";
  family.defaults["model.logit_cap"] = "0";
  family.defaults["model.window_layers"] = "1,1,1,1,1,0";
  family.defaults["model.rotary_theta"] = "1e6";
  family.defaults["model.window_rotary_theta"] = "1e4";
  family.architecture.map_config = map_gemma3;
  family.architecture.wrapper = {"gemma3",
                                 "Gemma3ForConditionalGeneration",
                                 {"language_model.model.", "model.language_model.", "language_model."},
                                 {"vision_tower.", "multi_modal_projector."}};
  using enum GgufArchitecture::Has;
  family.gguf = {{.name = "gemma3",
                  .norm_placement = NormPlacement::both,
                  .qk_norm = QkNorm::head,
                  .activation = Activation::geglu_tanh,
                  .any_head_size = true,
                  .any_rotary_share = true,
                  .logit_cap = optionally,
                  .window = optionally,
                  .window_theta = true,
                  .scales_windows = false,
                  .scales_embedding = true,
                  .layers_scaled_by_width = 62}};
  return family;
}

}  // namespace lockstep::model::families
