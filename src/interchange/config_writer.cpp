#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <vector>

#include "core/error.hpp"
#include "interchange/config.hpp"
#include "interchange/config_members.hpp"

namespace lockstep::interchange {
namespace {

using nlohmann::json;
using KeyValues = std::map<std::string, std::string, std::less<>>;

// A value that it cannot write is left out, and so reads back as another.
class ConfigWriter final : public model::ConfigMap {
 public:
  explicit ConfigWriter(const input::ModelShape& shape) : settings_(shape.settings), values_(shape.values) {
    values_.insert(shape.others.begin(), shape.others.end());
    values_["model.embedding_multiplier"] = fmt::to_string(settings_.embedding_scale());
    if (settings_.attention_multiplier == 0)
      values_["model.attention_multiplier"] = fmt::to_string(1 / std::sqrt(settings_.head_size));
  }

  void count(const std::string& key, const Strings& names, const std::string& /*absent*/) override {
    if (!values_.contains(key)) return;
    const Index value = std::stoll(values_.at(key));
    config[names.front()] = value < 0 ? json() : json(value);
  }

  void real(const std::string& key, const std::string& name, const std::string& /*absent*/) override {
    config[name] = std::stod(values_.at(key));
  }

  void optional(const std::string& key, const std::string& name) override {
    config[name] = values_.at(key) == "0" ? json() : json(std::stod(values_.at(key)));
  }

  void inverse_root(const std::string& key, const std::string& name, Index /*absent*/) override {
    config[name] = std::llround(std::pow(std::stod(values_.at(key)), -2));
  }

  void word(const std::string& key, const std::string& name, const Words& words) override {
    const auto found = std::ranges::find(words, values_.at(key), &Words::value_type::second);
    if (found != words.end()) config[name] = found->first;
  }

  void flags(const std::string& key, const Strings& names, const Strings& values) override {
    if (!values_.contains(key)) return;
    const auto found = std::ranges::find(values, values_.at(key));
    for (std::size_t bit = 0; bit < names.size() && found != values.end(); ++bit)
      config[names[bit]] = ((found - values.begin()) >> bit & 1) == 1;
  }

  void constant(const std::string& /*name*/, bool /*value*/) override {}

  void exactly(const std::string& /*name*/, double /*value*/) override {}

  void expert_layers() override {
    json& dense = config[kDenseLayers] = json::array();
    for (Index layer = 0; layer < settings_.layers; ++layer) {
      if (!settings_.has_experts_in(layer)) dense.push_back(layer);
    }
  }

  void rotary(const Rotary& members) override {
    config[members.theta] = settings_.rotary_theta;
    if (!members.share.empty()) config[members.share] = settings_.rotary_share;
    json rope = {{"rope_type", "default"}};
    if (settings_.is_rotary_scaled()) rope = config["rope_scaling"] = scaling(members);
    if (!members.absent.empty()) config["rope_scaling"] = rope;
    if (!members.by_layer_type) return;
    rope["rope_theta"] = settings_.rotary_theta;
    const double own = settings_.window_rotary_theta;
    const json sliding = own > 0 ? json{{"rope_type", "default"}, {"rope_theta", own}} : rope;
    config["rope_parameters"] = {{kFullAttention, rope}, {kSlidingAttention, sliding}};
    if (!members.window_theta.empty()) config[members.window_theta] = sliding["rope_theta"];
  }

  void rotary_layers() override { config["no_rope_layers"] = by_layer(settings_.rotary_layers, 0, 1); }

  void windows(const Windows& members) override {
    const bool is_on = settings_.window > 0;
    if (members.is_switched) config["use_sliding_window"] = is_on;
    // Some classes want a size even if no layer has it.
    const bool needs_size = members.layers == Windows::Layers::but_every_nth;
    config[kWindow] = is_on ? json(settings_.window) : needs_size ? json(settings_.max_positions) : json();
    if (members.layers != Windows::Layers::all)
      config[kLayerTypes] = by_layer(is_on ? settings_.window_layers : model::LayerPattern{0}, kFullAttention,
                                     kSlidingAttention);
  }

  void delta_layers() override {
    config[kLayerTypes] = by_layer(settings_.delta.layers, kFullAttention, kLinearAttention);
  }

  json config;

 private:
  json by_layer(const model::LayerPattern& pattern, const json& zero, const json& one) const {
    json list;
    for (Index layer = 0; layer < settings_.layers; ++layer)
      list.push_back(model::holds_for(pattern, layer) ? one : zero);
    return list;
  }

  json scaling(const Rotary& members) {
    const std::string& type = values_.at("model.rotary_scaling");
    json rope = {{"rope_type", type}, {"factor", settings_.rotary_factor}};
    for (const ScalingMember& member : kScalingMembers) {
      if (member.scaling != type) continue;
      using enum ScalingMember::Kind;
      const json parsed = json::parse('[' + values_.at(member.key) + ']');
      rope[member.name] = member.kind == flag     ? parsed[0]
                          : member.kind == number ? json(parsed[0].get<double>())
                                                  : json(parsed.get<std::vector<double>>());
    }
    const Index original = settings_.rotary_original_positions;
    if (type == "dynamic") config["max_position_embeddings"] = original;
    if (type != "dynamic" && type != "linear") rope[kOriginalPositions] = original;
    if (!members.original_positions.empty()) config[kOriginalPositions] = original;
    return rope;
  }

  const model::Settings& settings_;
  KeyValues values_;
};

// The keys that decide what a model computes, with one spelling for each meaning.
KeyValues essentials(const input::ModelShape& shape) {
  const model::Settings& settings = shape.settings;
  KeyValues values = shape.values;
  for (const char* key : {"model.family", "model.sequence", "model.padding_id"}) values.erase(key);
  if (settings.rotary_scaling == model::RotaryScaling::dynamic) values.erase("model.max_positions");
  if (settings.sparse_layers() == settings.layers) values.erase("model.ffn_hidden");
  if (!settings.is_rotary_scaled()) {
    for (const char* key : {"model.rotary_scaling", "model.rotary_original_positions"}) values.erase(key);
    for (const ScalingMember& member : kScalingMembers) values.erase(member.key);
    if (settings.window_rotary_theta == settings.rotary_theta) values["model.window_rotary_theta"] = "0";
  }
  const auto spell = [&](const char* key, double value, double when_zero) {
    values[key] = std::abs(value / when_zero - 1) < 1e-7 ? "0" : fmt::format("{:.7g}", value);
  };
  spell("model.embedding_multiplier", settings.embedding_multiplier, std::sqrt(settings.hidden));
  spell("model.attention_multiplier", settings.attention_multiplier, 1 / std::sqrt(settings.head_size));
  return values;
}

// What `shape` would need for transformers to load `config` as the same model.
std::vector<std::string> find_needs(const input::ModelShape& shape, const model::Family& family,
                                    const json& config) try {
  std::vector<std::string> needs;
  const KeyValues own = essentials(shape);
  const KeyValues read_back =
      essentials(read_config({config, family.architecture.type}, family.architecture.type));
  for (const auto& [key, value] : read_back) {
    if (own.contains(key) && own.at(key) != value) needs.push_back(fmt::format("{} = {}", key, value));
  }
  if (needs.empty() && read_back != own) needs.emplace_back("other rotary positions");
  const auto find_lack = family.architecture.find_lack;
  if (needs.empty() && find_lack != nullptr && !find_lack(shape.settings).empty())
    needs.push_back(find_lack(shape.settings));
  return needs;
} catch (const InputError& error) {
  return {fmt::format("other settings ({})", error.what())};
}

// Its own comes first, and then the best known: those that are no variant of another.
std::vector<const model::Family*> candidates_for(const model::Settings& settings) {
  const model::Family& own = *settings.family;
  std::vector<const model::Family*> candidates;
  for (const model::Family& family : model::all_families()) {
    if (!family.architecture.type.empty() && family.build == own.build && family.layer == own.layer &&
        family.architecture.layer == own.layer &&
        (&family == &own || family.defaults.contains("model.experts") == (settings.experts.count > 0)))
      candidates.push_back(&family);
  }
  std::ranges::stable_sort(
      candidates, {}, [&](const auto* family) { return std::pair(family != &own, !family->parent.empty()); });
  return candidates;
}

}  // namespace

std::optional<std::string> find_differing_key(const input::ModelShape& one, const input::ModelShape& other) {
  KeyValues theirs = essentials(other);
  for (const auto& [key, value] : essentials(one)) {
    if (key == "model.max_positions" && one.settings.positions == model::Positions::rotary) continue;
    if (theirs.contains(key) && theirs[key] != value)
      return fmt::format("{}, which is {} and {}", key, value, theirs[key]);
  }
  return std::nullopt;
}

WrittenConfig write_config(const input::ModelShape& shape, Precision precision) {
  const std::vector<const model::Family*> candidates = candidates_for(shape.settings);
  if (candidates.empty()) {
    throw InputError(
        fmt::format("{} is a {} model, for which transformers has no architecture; read /weights of its "
                    "checkpoint, whose tensors have PyTorch's shapes",
                    shape.source, shape.settings.family->name));
  }

  std::vector<std::pair<std::size_t, std::string>> unmet;  // with the number of needs
  for (const model::Family* family : candidates) {
    constexpr std::array kTypes = {"float32", "bfloat16", "float16"};
    const char* type = kTypes[static_cast<std::size_t>(precision)];
    ConfigWriter writer(shape);
    map_config(*family, writer);
    writer.config.update({{"model_type", family->architecture.type},
                          {"architectures", {family->architecture.classes.front()}},
                          {"dtype", type},
                          {"torch_dtype", type}});
    const std::vector<std::string> needs = find_needs(shape, *family, writer.config);
    if (needs.empty()) return {family, writer.config};
    const bool is_unreadable = needs.front().starts_with("other settings");
    unmet.emplace_back(is_unreadable ? shape.values.size() : needs.size(),
                       fmt::format("{} needs {}", family->architecture.type, fmt::join(needs, ", ")));
  }
  const auto nearest = std::min_element(unmet.begin() + 1, unmet.end(),
                                        [](const auto& a, const auto& b) { return a.first < b.first; });
  throw InputError(fmt::format("no Hugging Face architecture computes this model: {}{}", unmet.front().second,
                               nearest == unmet.end() ? "" : "; " + nearest->second));
}

}  // namespace lockstep::interchange
