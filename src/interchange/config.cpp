#include "interchange/config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "core/error.hpp"

namespace lockstep::interchange {
namespace {

using nlohmann::json;
using Words = std::vector<std::pair<std::string, std::string>>;

constexpr const char* kOriginalPositions = "original_max_position_embeddings";
// Of Llama 3's scaling: our keys, and their members.
const Words kScaling = {{"model.rotary_factor", "factor"},
                        {"model.rotary_low_frequency", "low_freq_factor"},
                        {"model.rotary_high_frequency", "high_freq_factor"},
                        {"model.rotary_original_positions", kOriginalPositions}};

void expect(const JsonObject& object, const std::string& name, const json& supported) {
  if (object.has(name) && object.at(name) != supported)
    object.refuse(name, fmt::format("is not supported; use a model that has {}", supported.dump()));
}

void expect_none(const JsonObject& object, const std::string& name, std::string_view kind_of_model) {
  if (!object.at(name).empty())
    object.refuse(name, fmt::format("is not supported; use a model {}", kind_of_model));
}

// What the member's word is called here.
std::string translate(const JsonObject& object, const std::string& name, const Words& words) {
  std::vector<std::string> supported;
  for (const auto& [theirs, ours] : words) {
    if (object.word(name, words.front().first) == theirs) return ours;
    supported.push_back(theirs);
  }
  object.refuse(name,
                fmt::format("is not supported; use a model with one of {}", fmt::join(supported, ", ")));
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
    if (!input::is_shape(key)) return;
    if (config_.has(name) || absent == kRequired) return take(key, config_, name);
    if (!absent.empty()) keys[key] = {absent, config_.place_of(name)};
  }

  void word(const std::string& key, const std::string& name, const Words& words) override {
    if (config_.has(name)) keys[key] = {translate(config_, name, words), config_.place_of(name)};
  }

  void flags(const std::string& key, const Strings& names, const Strings& values) override {
    if (std::ranges::none_of(names, [&](const auto& name) { return config_.has(name); })) return;
    std::size_t bits = 0;
    for (std::size_t bit = 0; bit < names.size(); ++bit)
      bits |= std::size_t{config_.flag(names[bit], false)} << bit;
    keys[key] = {values.at(bits), config_.place_of(names.front())};
  }

  void constant(const std::string& name, bool value, bool /*is_written*/) override {
    expect(config_, name, value);
    reads_window &= name != "use_sliding_window";
  }

  // transformers 4 writes rope_theta and rope_scaling, and 5 gathers them in rope_parameters.
  void rotary() override {
    const JsonObject rope =
        config_.object(config_.at("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
    expect(config_, "rope_interleaved", false);
    expect(config_, "partial_rotary_factor", 1);
    expect(rope, "partial_rotary_factor", 1);
    expect_none(rope, "mrope_section", "for text alone");
    expect_none(rope, "full_attention", "whose layers are all alike");
    real("model.rotary_theta", "rope_theta", "");
    if (rope.has("rope_theta")) take("model.rotary_theta", rope, "rope_theta");
    if (translate(rope, rope.has("rope_type") ? "rope_type" : "type", {{"default", ""}, {"llama3", "scaled"}})
            .empty())
      return;
    for (const auto& [key, name] : kScaling)
      take(key, name == kOriginalPositions && config_.has(name) ? config_ : rope, name);
  }

  std::map<std::string, input::Translated> keys;
  bool reads_window = true;  // unless a switch turns it off

 private:
  void take(const std::string& key, const JsonObject& object, const std::string& name) {
    keys[key] = {fmt::to_string(object.number(name)), object.place_of(name)};
  }

  const JsonObject& config_;
};

// A value that it cannot write is left out, and so reads back as another.
class ConfigWriter final : public model::ConfigMap {
 public:
  explicit ConfigWriter(const input::ModelShape& shape) : values_(shape.values) {
    values_.insert(shape.others.begin(), shape.others.end());
  }

  void count(const std::string& key, const Strings& names, const std::string& /*absent*/) override {
    config[names.front()] = std::stoll(values_.at(key));
  }

  void real(const std::string& key, const std::string& name, const std::string& /*absent*/) override {
    config[name] = std::stod(values_.at(key));
  }

  void word(const std::string& key, const std::string& name, const Words& words) override {
    const auto found = std::ranges::find(words, values_.at(key), &Words::value_type::second);
    if (found != words.end()) config[name] = found->first;
  }

  void flags(const std::string& key, const Strings& names, const Strings& values) override {
    const auto found = std::ranges::find(values, values_.at(key));
    for (std::size_t bit = 0; bit < names.size() && found != values.end(); ++bit)
      config[names[bit]] = ((found - values.begin()) >> bit & 1) == 1;
  }

  void constant(const std::string& name, bool value, bool is_written) override {
    if (is_written) config[name] = value;
  }

  void rotary() override {
    real("model.rotary_theta", "rope_theta", "");
    if (std::stod(values_.at("model.rotary_factor")) == 1) return;
    json& rope = config["rope_scaling"] = {{"rope_type", "llama3"}};
    for (const auto& [key, name] : kScaling) {
      const std::string& value = values_.at(key);
      rope[name] = name == kOriginalPositions ? json(std::stoll(value)) : json(std::stod(value));
    }
  }

  json config;

 private:
  std::map<std::string, std::string, std::less<>> values_;
};

void map_config(const model::Family& family, model::ConfigMap& config) {
  family.architecture.map_config(config);
  config.count("model.vocabulary", {"vocab_size"}, model::ConfigMap::kRequired);
  config.flags("model.tied", {"tie_word_embeddings"}, {"false", "true"});
}

const model::Family& family_of(const JsonObject& config) {
  std::vector<std::string> types;
  for (const model::Family& family : model::all_families()) {
    if (family.architecture.type.empty() || family.architecture.layer != family.layer) continue;
    if (family.architecture.type == config.word("model_type", "")) return family;
    types.push_back(family.architecture.type);
  }
  config.refuse("model_type",
                fmt::format("must be one of {}: no other architecture is supported", fmt::join(types, ", ")));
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

// What `shape` would need for transformers to load `config` as the same model.
std::vector<std::string> find_needs(const input::ModelShape& shape, const model::Family& family,
                                    const json& config) try {
  std::vector<std::string> needs;
  const bool is_scaled = shape.settings.rotary_factor != 1;
  const input::ModelShape read_back =
      read_config({config, family.architecture.type}, family.architecture.type);
  for (const auto& [key, value] : read_back.values) {
    const bool has_effect = key != "model.family" && key != "model.sequence" &&
                            (is_scaled || std::ranges::count(kScaling, key, &Words::value_type::first) == 0);
    if (has_effect && (!shape.values.contains(key) || shape.values.at(key) != value))
      needs.push_back(fmt::format("{} = {}", key, value));
  }
  const auto find_lack = family.architecture.find_lack;
  if (needs.empty() && find_lack != nullptr && !find_lack(shape.settings).empty())
    needs.push_back(find_lack(shape.settings));
  return needs;
} catch (const InputError& error) {
  return {fmt::format("other settings ({})", error.what())};
}

}  // namespace

input::ModelShape read_config(const JsonObject& config, const std::string& source) {
  const model::Family& family = family_of(config);
  // The model without its output layer will do, where that layer is tied.
  for (const json& name : config.at("architectures")) {
    const std::vector<std::string>& classes = family.architecture.classes;
    if (std::ranges::none_of(classes, [&](const std::string& known) { return name == known; }))
      config.refuse("architectures", fmt::format("is not supported; use a {}", classes.front()));
  }
  ConfigReader reader(config);
  map_config(family, reader);
  expect_none(config, "quantization_config", "with fp32, bf16 or fp16 weights");
  expect_none(config, "auto_map", "that needs no code of its own");
  expect_none(config, "pruned_heads", "with all its heads");
  expect_none(config, "per_layer_config", "whose layers are all alike");
  expect_none(config, "configuration_files", "that config.json itself describes");
  expect_none(config, "transformers_weights", "whose weights have the usual file names");
  expect(config, "is_causal", true);
  expect(config, "is_encoder_decoder", false);
  reader.keys["model.family"] = {family.name, config.place_of("model_type")};
  reader.keys["model.sequence"] = reader.keys.at("model.max_positions");
  input::ModelShape shape = input::settle_shape(source, reader.keys);
  expect_full_attention(config, reader.reads_window, shape.settings.max_positions);
  return shape;
}

WrittenConfig write_config(const input::ModelShape& shape, Precision precision) {
  const model::Family& own = *shape.settings.family;
  std::vector<const model::Family*> candidates;
  for (const model::Family& family : model::all_families()) {
    if (!family.architecture.type.empty() && family.build == own.build && family.layer == own.layer &&
        family.architecture.layer == own.layer)
      candidates.insert(&family == &own ? candidates.begin() : candidates.end(), &family);
  }
  if (candidates.empty()) {
    throw InputError(
        fmt::format("{} is a {} model, for which transformers has no architecture; read /weights of its "
                    "checkpoint, whose tensors have PyTorch's shapes",
                    shape.source, own.name));
  }

  std::vector<std::string> unmet;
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
    unmet.push_back(fmt::format("{} needs {}", family->architecture.type, fmt::join(needs, ", ")));
  }
  throw InputError(
      fmt::format("no Hugging Face architecture computes this model: {}", fmt::join(unmet, "; ")));
}

}  // namespace lockstep::interchange
