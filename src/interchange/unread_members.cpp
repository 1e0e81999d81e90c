#include "interchange/unread_members.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "input/text.hpp"
#include "interchange/advice.hpp"
#include "interchange/config_members.hpp"

namespace lockstep::interchange {
namespace {

using Names = model::ConfigMap::Strings;

constexpr auto kHarmless = std::to_array<const char*>(
    {// Of every class, in transformers 4 or 5.
     "_*", "*_version", "*_token_id", "dtype", "torch_dtype", "return_dict", "chunk_size_feed_forward",
     "id2label", "label2id", "num_labels", "problem_type", "finetuning_task", "task_specific_params",
     "prefix", "tokenizer_class", "torchscript", "use_bfloat16", "tf_legacy_loss", "tie_encoder_decoder",
     "is_decoder", "add_cross_attention", "gradient_checkpointing",
     // Of some: other heads, the order of sums, and images.
     "summary_*", "classifier_dropout", "pretraining_tp", "reorder_and_upcast_attn", "vision_config",
     "mm_tokens_per_image", "*_token_index", "mtp_*", "language_model_only",
     // Of those with experts. The first two belong to transformers' training, and the last is Qwen3 MoE's.
     "output_router_logits", "router_aux_loss_coef", "max_window_layers",
     // Left by older versions and other programs.
     "n_ctx", "eos_token_ids", "sliding_window_size", "is_llama_config", "transformers.js_config",
     "unsloth_*", "mamba_ssm_dtype", "mlp_only_layers", "experts_per_token", "initial_context_length"});

bool is_harmless(const std::string& name) {
  const auto matches = [&](const char* pattern) { return ::fnmatch(pattern, name.c_str(), 0) == 0; };
  return std::ranges::any_of(kHarmless, matches) || is_generation_key(name);
}

void add(Names& names, const Names& more) { names.insert(names.end(), more.begin(), more.end()); }

// Of any model, and of one that holds it as its text_config.
Names common_members() {
  Names names = {"model_type", "architectures",      "auto_map",           "initializer_range",
                 "is_causal",  "is_encoder_decoder", "tie_word_embeddings"};
  for (const UnsupportedMember& member : kUnsupportedMembers) names.emplace_back(member.name);
  return names;
}

// The members that are read for a family.
class MemberList final : public model::ConfigMap {
 public:
  explicit MemberList(const model::Family& family) { map_config(family, *this); }

  void count(const std::string& /*key*/, const Strings& all, const std::string& /*absent*/) override {
    add(names, all);
  }
  void real(const std::string& /*key*/, const std::string& name, const std::string& /*absent*/) override {
    add(names, {name});
  }
  void optional(const std::string& /*key*/, const std::string& name) override { add(names, {name}); }
  void inverse_root(const std::string& /*key*/, const std::string& name, Index /*absent*/) override {
    add(names, {name});
  }
  void word(const std::string& /*key*/, const std::string& name, const Words& /*words*/) override {
    add(names, {name});
  }
  void flags(const std::string& /*key*/, const Strings& all, const Strings& /*values*/) override {
    add(names, all);
  }
  void constant(const std::string& name, bool /*value*/) override { add(names, {name}); }
  void exactly(const std::string& name, double /*value*/) override { add(names, {name}); }
  void expert_layers() override { add(names, {"decoder_sparse_step", kDenseLayers}); }
  void rotary(const Rotary& members) override {
    rotation = members;
    add(names, {"rope_parameters", "rope_scaling", "rope_interleaved", kShare, kOriginalPositions,
                members.theta, members.share, members.window_theta});
  }
  void rotary_layers() override { add(names, {"no_rope_layers", "no_rope_layer_interval"}); }
  void windows(const Windows& members) override {
    add(names, {members.n_member, members.is_switched ? "use_sliding_window" : ""});
  }
  void delta_layers() override { add(names, {kFullInterval}); }

  // Those of rope_parameters or rope_scaling that count for its type. All do for an unknown one.
  Names names_in(const JsonObject& rope) const {
    const std::string type = rope.word("rope_type", rope.word("type", "default"));
    const auto found = std::ranges::find(rotation.scalings, type, &Words::value_type::first);
    const auto is = [&](std::string_view scaling) {
      return found == rotation.scalings.end() || found->second == scaling;
    };
    Names own = {"rope_type", "type", "rope_theta", kShare, "mrope_section"};
    if (rotation.has_sections) own.emplace_back("mrope_interleaved");
    if (type != "default") add(own, {"factor", kOriginalPositions});
    if (is("yarn")) add(own, {"mscale", "mscale_all_dim"});
    for (const ScalingMember& member : kScalingMembers) {
      if (is(member.scaling)) own.emplace_back(member.name);
    }
    return own;
  }

  Names names = {kWindow, kLayerTypes, "attention_chunk_size"};  // some may be empty
  Rotary rotation;
};

class Checker {
 public:
  explicit Checker(const model::Family& family) : type_(family.architecture.type), members_(family) {}

  void check_wrapper(const JsonObject& config) {
    Names names = common_members();
    names.emplace_back("text_config");
    check(config, names);
  }

  void check_model(const JsonObject& config) {
    Names names = common_members();
    add(names, members_.names);
    check(config, names);
    for (const char* name : {"rope_parameters", "rope_scaling"}) {
      if (std::ranges::count(names, name) > 0) check_rope(config.object(name));
    }
  }

  std::vector<std::string> warnings;

 private:
  void check_rope(const JsonObject& rope) {
    Names names = members_.names_in(rope);
    for (const char* layer_type : {kFullAttention, kSlidingAttention}) {
      names.emplace_back(layer_type);
      const JsonObject own = rope.object(layer_type);
      check(own, members_.names_in(own));
    }
    check(rope, names);
  }

  void check(const JsonObject& object, const Names& names) {
    constexpr std::size_t kMostSlips = 2;
    for (const auto& [name, value] : object.members().items()) {
      if (std::ranges::count(names, name) > 0 || is_harmless(name)) continue;
      const std::string plain = input::folded(name);
      const auto meant = input::nearest(plain, {names.begin(), names.end()});
      if (meant && object.has(std::string(*meant)) && object.at(std::string(*meant)) == value) continue;
      const std::string hint = meant ? fmt::format(R"(; did you mean "{}"?)", *meant) : "";
      const std::string problem =
          fmt::format("{} has no effect on a {} model{}", object.place_of(name), type_, hint);
      if (meant && input::edit_distance(plain, *meant) <= kMostSlips)
        throw InputError(problem + " Correct it, or remove it");
      if (!value.is_null()) warnings.push_back(problem);
    }
  }

  std::string type_;
  MemberList members_;
};

}  // namespace

std::vector<std::string> check_unread_members(const JsonObject& config, const model::Family& family) {
  Checker checker(family);
  const bool is_wrapped = config.word("model_type", "") != family.architecture.type;
  if (is_wrapped) checker.check_wrapper(config);
  checker.check_model(is_wrapped ? config.object("text_config") : config);
  return checker.warnings;
}

}  // namespace lockstep::interchange
