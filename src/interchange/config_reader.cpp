#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "core/math.hpp"
#include "interchange/config.hpp"
#include "interchange/config_members.hpp"
#include "interchange/unread_members.hpp"

namespace lockstep::interchange {
namespace {

using nlohmann::json;

void expect(const JsonObject& object, const std::string& name, const json& supported) {
  if (object.has(name) && object.at(name) != supported)
    object.refuse(name, fmt::format("is not supported; use a model that has {}", supported.dump()));
}

void expect_none(const JsonObject& object, const std::string& name, std::string_view kind_of_model) {
  if (!object.at(name).empty())
    object.refuse(name, fmt::format("is not supported; use a model {}", kind_of_model));
}

// What the member's word is called here.
std::string translate(const JsonObject& object, const std::string& name,
                      const model::ConfigMap::Words& words) {
  std::vector<std::string> supported;
  for (const auto& [theirs, ours] : words) {
    if (object.word(name, words.front().first) == theirs) return ours;
    supported.push_back(theirs);
  }
  object.refuse(name,
                fmt::format("is not supported; use a model with one of {}", fmt::join(supported, ", ")));
}

// `base` with the members of `changes`, under the name of the latter unless it is empty.
JsonObject updated(const JsonObject& base, const JsonObject& changes) {
  if (changes.members().empty()) return base;
  json members = base.members();
  members.update(changes.members());
  return {members, changes.place()};
}

// DeepSeek's way to give YaRN's multiplier.
double multiplier_by_mscale(const JsonObject& rope, double factor) {
  const auto term = [&](const char* name) { return 1 + 0.1 * rope.number(name) * math::log(factor); };
  return term("mscale") / term("mscale_all_dim");
}

class ConfigReader final : public model::ConfigMap {
 public:
  explicit ConfigReader(const JsonObject& config) : config_(config) {}

  void count(const std::string& key, const Strings& names, const std::string& absent) override {
    const auto present =
        std::find_if(names.rbegin(), names.rend(), [&](const auto& name) { return config_.has(name); });
    real(key, present == names.rend() ? names.front() : *present, absent);
  }

  void real(const std::string& key, const std::string& name, const std::string& absent) override {
    if (!input::is_shape(key)) {
      if (config_.has(name) && config_.number(name) > 0) dropout[key] = config_.number(name);
      return;
    }
    if (config_.has(name) || absent == kRequired) return set(key, config_.number(name), name);
    if (config_.members().contains(name)) {
      // A null is transformers' way to ask for these keys' own defaults.
      constexpr auto kMayBeNull =
          std::to_array<std::string_view>({"model.kv_heads", "model.head_size", "model.ffn_hidden",
                                           "model.padding_id", "model.rotary_share"});
      if (std::ranges::count(kMayBeNull, key) == 0) config_.refuse(name, "must be a number");
    } else if (!absent.empty()) {
      set(key, absent, name);
    }
  }

  void optional(const std::string& key, const std::string& name) override {
    if (config_.members().contains(name)) set(key, config_.has(name) ? config_.number(name) : 0, name);
  }

  void inverse_root(const std::string& key, const std::string& name, Index absent) override {
    const double square = config_.number(name, static_cast<double>(absent));
    if (square <= 0) config_.refuse(name, "must be above 0");
    set(key, 1 / std::sqrt(square), name);
  }

  void word(const std::string& key, const std::string& name, const Words& words) override {
    if (config_.has(name)) set(key, translate(config_, name, words), name);
  }

  void flags(const std::string& key, const Strings& names, const Strings& values) override {
    if (std::ranges::none_of(names, [&](const auto& name) { return config_.has(name); })) return;
    std::size_t bits = 0;
    for (std::size_t bit = 0; bit < names.size(); ++bit)
      bits |= std::size_t{config_.flag(names[bit], false)} << bit;
    set(key, values.at(bits), names.front());
  }

  void constant(const std::string& name, bool value) override { expect(config_, name, value); }

  void exactly(const std::string& name, double value) override { expect(config_, name, value); }

  void expert_layers() override {
    constexpr const char* kStep = "decoder_sparse_step";
    model::LayerPattern pattern = but_every(config_.has(kStep) ? whole(kStep) : 1, kStep);
    const json& dense = config_.at(kDenseLayers);
    if (config_.has(kDenseLayers) && !dense.is_array())
      config_.refuse(kDenseLayers, "must be a list of layers");
    for (Index layer = 0; layer < layers(); ++layer)
      pattern[layer] = pattern[layer] == 0 && std::count(dense.begin(), dense.end(), layer) == 0 ? 1 : 0;
    set("model.expert_layers", fmt::to_string(fmt::join(pattern, ",")),
        config_.has(kDenseLayers) ? kDenseLayers : kStep);
  }

  // transformers 4 writes rope_theta and rope_scaling, and 5 gathers them in rope_parameters.
  void rotary(const Rotary& members) override {
    const JsonObject parameters =
        config_.has("rope_parameters") || members.absent.empty()
            ? config_.object("rope_parameters")
            : JsonObject(json::parse(members.absent), config_.place_of("rope_parameters"));
    const JsonObject scaling = config_.object("rope_scaling");
    const JsonObject rope = members.by_layer_type       ? updated(parameters.object(kFullAttention), scaling)
                            : scaling.members().empty() ? parameters
                                                        : scaling;
    expect(config_, "rope_interleaved", false);
    if (!members.has_sections) expect_none(rope, "mrope_section", "for text alone");
    expect_none(rope, kFullAttention, "whose layers are all alike");
    read_theta("model.rotary_theta", rope, members.theta);
    if (members.share != kShare)
      expect(config_, kShare, members.share.empty() ? json(1) : config_.at(members.share));
    if (members.share.empty()) expect(rope, kShare, 1);
    if (!members.share.empty()) real("model.rotary_share", members.share, "");
    if (rope.has(kShare)) take("model.rotary_share", rope, kShare);
    read_scaling(rope, members);
    if (members.by_layer_type) read_window_rotation(parameters, rope, members);
  }

  void rotary_layers() override {
    constexpr const char* kList = "no_rope_layers";  // in which 1 means that the layer does rotate
    constexpr const char* kInterval = "no_rope_layer_interval";
    rotates_ = config_.has(kList) ? read_layers(kList, 0, 1)
                                  : but_every(config_.has(kInterval) ? whole(kInterval) : 4, kInterval);
    set("model.rotary_layers", fmt::to_string(fmt::join(rotates_, ",")),
        config_.has(kList) ? kList : kInterval);
  }

  void windows(const Windows& members) override {
    reads_windows_ = true;
    set("model.window", members.size, kWindow);
    optional("model.window", kWindow);
    const bool is_on = keys["model.window"].value != "0" &&
                       (!members.is_switched || config_.flag("use_sliding_window", false));
    model::LayerPattern pattern = is_on ? usual_windows(members) : model::LayerPattern(layers(), 0);
    if (config_.has(kLayerTypes)) {
      const model::LayerPattern listed = read_layers(kLayerTypes, kFullAttention, kSlidingAttention);
      if ((!is_on || members.layers == Windows::Layers::all) && listed != pattern)
        config_.refuse(kLayerTypes,
                       "contradicts the keys that give this architecture its windows; remove it");
      pattern = listed;
    }
    if (std::ranges::count(pattern, 1) > 0)
      return set("model.window_layers", fmt::to_string(fmt::join(pattern, ",")), kLayerTypes);
    set("model.window", 0, kWindow);
    keys.erase("model.window_rotary_theta");
  }

  void delta_layers() override {
    reads_delta_layers_ = true;
    const model::LayerPattern pattern =
        config_.has(kLayerTypes)
            ? read_layers(kLayerTypes, kFullAttention, kLinearAttention)
            : but_every(config_.has(kFullInterval) ? whole(kFullInterval) : 4, kFullInterval);
    if (std::ranges::count(pattern, 1) == 0)
      std::erase_if(keys, [](const auto& key) { return key.first.starts_with("model.delta_"); });
    set("model.delta_layers", fmt::to_string(fmt::join(pattern, ",")), kLayerTypes);
  }

  // transformers' cache follows these for any architecture, and forgets what lies outside a window.
  void expect_no_other_window(Index context) const {
    for (const json& type : config_.at(kLayerTypes)) {
      if (type != kFullAttention && !reads_windows_ && !reads_delta_layers_)
        config_.refuse(kLayerTypes, R"(is not supported; use a model with "full_attention" in all layers)");
    }
    for (const std::string window : {kWindow, "attention_chunk_size"}) {
      if (config_.has(kLayerTypes) || (window == kWindow && reads_windows_)) continue;
      if (config_.has(window) && config_.number(window) < static_cast<double>(context))
        config_.refuse(window, "is not supported; remove it if the model attends to its whole context");
    }
  }

  std::map<std::string, input::Translated> keys;
  std::map<std::string, double> dropout;

 private:
  void set(const std::string& key, const auto& value, const std::string& name) {
    const bool is_given = config_.members().contains(name);
    keys[key] = {fmt::format("{}", value),
                 config_.place_of(name) + (is_given ? "" : " is missing, so it has transformers' default")};
  }

  void take(const std::string& key, const JsonObject& object, const std::string& name) {
    const json& value = object.at(name);
    keys[key] = {value.is_array() || value.is_boolean() ? value.dump() : fmt::to_string(object.number(name)),
                 object.place_of(name)};
  }

  // Within what the keys allow, which check it again.
  Index whole(const std::string& name) const {
    return std::llround(std::clamp(config_.number(name), 0.0, 1e4));
  }
  Index layers() const { return whole("num_hidden_layers"); }

  model::LayerPattern but_every(Index n, const std::string& name) const {
    if (n < 1) config_.refuse(name, "must be at least 1");
    model::LayerPattern pattern;
    for (Index layer = 1; layer <= layers(); ++layer) pattern.push_back(layer % n == 0 ? 0 : 1);
    return pattern;
  }

  model::LayerPattern read_layers(const std::string& name, const json& zero, const json& one) const {
    const json& list = config_.at(name);
    model::LayerPattern pattern;
    for (const json& entry : list) {
      if (entry == zero || entry == one) pattern.push_back(entry == one ? 1 : 0);
    }
    if (!list.is_array() || pattern.size() != list.size() || std::ssize(pattern) < layers())
      config_.refuse(name, fmt::format("must have {} or {} for each of the {} layers", zero.dump(),
                                       one.dump(), layers()));
    pattern.resize(layers());
    return pattern;
  }

  model::LayerPattern usual_windows(const Windows& members) const {
    using enum Windows::Layers;
    const Index n = config_.has(members.n_member) ? whole(members.n_member) : members.n;
    if (members.layers == but_every_nth) return but_every(n, members.n_member);
    model::LayerPattern pattern;
    for (Index layer = 0; layer < layers(); ++layer)
      pattern.push_back(members.layers == unrotated ? 1 - rotates_[layer] : layer >= n ? 1 : 0);
    return pattern;
  }

  void read_theta(const std::string& key, const JsonObject& rope, const std::string& older_name) {
    if (rope.has("rope_theta")) return take(key, rope, "rope_theta");
    if (!older_name.empty()) real(key, older_name, "");
  }

  static std::string scaling_of(const JsonObject& rope, const Rotary& members) {
    return translate(rope, rope.has("rope_type") ? "rope_type" : "type", members.scalings);
  }

  void read_scaling(const JsonObject& rope, const Rotary& members) {
    const std::string scaling = scaling_of(rope, members);
    if (scaling.empty()) return;
    keys["model.rotary_scaling"] = {scaling, rope.place_of("rope_type")};
    for (const ScalingMember& member : kScalingMembers) {
      if (member.scaling == scaling && (member.is_required || rope.has(member.name)))
        take(member.key, rope, member.name);
    }
    input::Translated& context = keys.at("model.max_positions");
    input::Translated original = context;
    if (scaling != "dynamic") {
      if (rope.has(kOriginalPositions))
        original = {fmt::to_string(rope.number(kOriginalPositions)), rope.place_of(kOriginalPositions)};
      if (!members.original_positions.empty())
        original = {members.original_positions, config_.place_of(kOriginalPositions)};
      if (config_.has(kOriginalPositions) && !members.by_layer_type)
        original = {fmt::to_string(config_.number(kOriginalPositions)), config_.place_of(kOriginalPositions)};
    }
    if (scaling != "linear") keys["model.rotary_original_positions"] = original;

    const bool may_follow = scaling == "yarn" || scaling == "longrope";
    const double factor = may_follow && !rope.has("factor")
                              ? std::max(1.0, std::stod(context.value) / std::stod(original.value))
                              : rope.number("factor");
    keys["model.rotary_factor"] = {fmt::to_string(factor), rope.place_of("factor")};
    // There max_position_embeddings is where the scaling begins.
    if (scaling == "dynamic") context.value = fmt::to_string(std::floor(std::stod(context.value) * factor));
    const auto is_set = [&](const char* name) { return rope.has(name) && rope.number(name) != 0; };
    if (scaling == "yarn" && !rope.has("attention_factor") && is_set("mscale") && is_set("mscale_all_dim"))
      keys["model.rotary_multiplier"] = {fmt::to_string(multiplier_by_mscale(rope, factor)),
                                         rope.place_of("mscale")};
  }

  void read_window_rotation(const JsonObject& parameters, const JsonObject& full, const Rotary& members) {
    // transformers would pass over these.
    for (const char* name : {"rope_type", "rope_theta"})
      expect_none(parameters, name, "with parameters for each layer type");
    expect(full, "truncate", true);
    const JsonObject sliding = parameters.object(kSlidingAttention);
    read_theta("model.window_rotary_theta", sliding, members.window_theta);
    if (scaling_of(sliding, members).empty()) return;
    if (sliding.members() != full.members())
      parameters.refuse(
          kSlidingAttention,
          "is not supported; use a model whose layers with a window are unscaled, or as the others");
    set("model.window_rotary_theta", 0, "rope_parameters");
  }

  const JsonObject& config_;
  model::LayerPattern rotates_;
  bool reads_windows_ = false;
  bool reads_delta_layers_ = false;
};

const model::Family& family_of(const JsonObject& config) {
  std::vector<std::string> types;
  for (const model::Family& family : model::all_families()) {
    if (family.architecture.layer != family.layer) continue;
    for (const std::string& type : {family.architecture.type, family.architecture.wrapper.type}) {
      if (type.empty()) continue;
      if (type == config.word("model_type", "")) return family;
      types.push_back(type);
    }
  }
  config.refuse("model_type",
                fmt::format("must be one of {}: no other architecture is supported", fmt::join(types, ", ")));
}

void expect_plain_model(const JsonObject& config, const model::Architecture& architecture) {
  // The model without its output layer will do, where that layer is tied.
  for (const json& name : config.at("architectures")) {
    const auto is_it = [&](const std::string& known) { return name == json(known); };
    if (std::ranges::none_of(architecture.classes, is_it) && name != architecture.wrapper.model_class)
      config.refuse("architectures", fmt::format("is not supported; use a {}", architecture.classes.front()));
  }
  const bool is_mxfp4 = architecture.experts == model::Architecture::Experts::interleaved &&
                        config.object(kQuantisation).word("quant_method", "") == "mxfp4";
  for (const auto& [name, remedy] : kUnsupportedMembers) {
    if (!is_mxfp4 || name != std::string_view(kQuantisation)) expect_none(config, name, remedy);
  }
  if (!architecture.is_published_with_code) expect_none(config, "auto_map", "that needs no code of its own");
  expect(config, "is_causal", true);
  expect(config, "is_encoder_decoder", false);
}

}  // namespace

input::ModelShape read_config(const JsonObject& config, const std::string& source) {
  const model::Family& family = family_of(config);
  const bool is_wrapped = config.word("model_type", "") != family.architecture.type;
  const JsonObject text = is_wrapped ? config.object("text_config") : config;
  std::vector<std::string> warnings = check_unread_members(config, family);
  if (is_wrapped && !config.has("text_config")) {
    config.refuse("model_type",
                  fmt::format(R"(also takes images, and needs a "text_config"; for text alone, use "{}")",
                              family.architecture.type));
  }
  for (const JsonObject* part : {&config, &text}) expect_plain_model(*part, family.architecture);
  ConfigReader reader(text);
  map_config(family, reader);
  std::map<std::string, input::Translated>& keys = reader.keys;
  if (is_wrapped)
    keys["model.tied"] = {
        fmt::to_string(config.flag("tie_word_embeddings", family.defaults.at("model.tied") == "true")),
        config.place_of("tie_word_embeddings")};
  // PyTorch counts a negative one from the end.
  if (const auto padding = keys.find("model.padding_id");
      padding != keys.end() && padding->second.value.starts_with('-'))
    padding->second.value =
        fmt::to_string(std::stod(keys.at("model.vocabulary").value) + std::stod(padding->second.value));
  keys["model.family"] = {family.name, config.place_of("model_type")};
  keys["model.sequence"] = keys.at("model.max_positions");
  input::ModelShape shape = input::settle_shape(source, keys);
  reader.expect_no_other_window(shape.settings.max_positions);
  if (shape.settings.experts.count > 0 && text.flag("output_router_logits", false)) {
    warnings.push_back(fmt::format(
        "{} adds a balance loss only in transformers; for the same here, set train.balance_loss to its "
        "router_aux_loss_coef, and train.balance_over = model",
        text.place_of("output_router_logits")));
  }
  shape.dropout = std::move(reader.dropout);
  shape.warnings = std::move(warnings);
  return shape;
}

}  // namespace lockstep::interchange
