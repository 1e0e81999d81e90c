// Hugging Face directories in and out, and what model.from takes from them.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "input/parameters.hpp"
#include "interchange/advice.hpp"
#include "interchange/describe.hpp"
#include "interchange/directory.hpp"
#include "interchange/export.hpp"
#include "interchange/tensor_names.hpp"
#include "support/model_files.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using interchange::open_directory;
using interchange::SavedModel;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

auto is_refused_with(const std::string& words) {
  return ::testing::ThrowsMessage<InputError>(HasSubstr(words));
}

// A recorded model that a test may change.
class Copy {
 public:
  explicit Copy(const std::string& name) { fs::copy(recorded_model(name), path()); }

  fs::path path() const { return scratch_ / "model"; }
  fs::path beside(const std::string& name) const { return scratch_ / name; }
  SavedModel open() const { return open_directory(path()); }
  void change_tensors(const std::function<void(RawTensors&)>& change) const {
    RawTensors tensors = read_weights(path());
    change(tensors);
    write_tensors(path() / "model.safetensors", tensors);
  }

 private:
  Scratch scratch_;
};

std::string bytes_of(const SavedModel& model, const std::string& name, Range elements, Precision precision) {
  std::string bytes(elements.size() * bytes_per_element(precision), 0);
  model.read(name, elements, precision, reinterpret_cast<std::byte*>(bytes.data()));
  return bytes;
}

std::string all_weights(const SavedModel& model) {
  const model::ParameterList parameters = model::make_model(model.settings()).parameters;
  std::string bytes;
  for (model::ParameterId id = 0; id < parameters.count(); ++id)
    bytes += bytes_of(model, parameters[id].name, {0, parameters[id].size()}, Precision::fp32);
  return bytes;
}

void export_to(const fs::path& directory, const SavedModel& model, Index shard_bytes = 1 << 30,
               bool overwrite = false) {
  interchange::export_model(comm::Communicator::self(), model,
                            {directory, model.precision, shard_bytes, overwrite});
}

TEST(SavedModel, GivesAnyRangeOfAParameter) {
  std::mt19937 random(1);
  for (const std::string name : {"gpt2", "llama", "qwen2", "phi3", "gpt_neox", "adapters/gpt2",
                                 "adapters/gpt_neox", "adapters/gemma3_text"}) {
    const SavedModel model = interchange::open_model(comm::Communicator::self(), recorded_model(name));
    const model::ParameterList parameters = model::make_model(model.settings()).parameters;
    for (int trial = 0; trial < 300; ++trial) {
      const model::Parameter& parameter = parameters[trial % parameters.count()];
      const auto precision = static_cast<Precision>(random() % 3);
      const Index begin = random() % parameter.size();
      const Index count = random() % (parameter.size() - begin + 1);
      const Index bytes = bytes_per_element(precision);
      ASSERT_EQ(bytes_of(model, parameter.name, {begin, begin + count}, precision),
                bytes_of(model, parameter.name, {0, parameter.size()}, precision)
                    .substr(begin * bytes, count * bytes))
          << name << ' ' << parameter.name;
    }
  }
}

TEST(Config, ReadsTheOldSpellingAsTheNew) {
  const Copy copy("llama");
  const input::ModelShape expected = copy.open().shape;
  EXPECT_EQ(expected.settings.rotary_theta, 500);
  patch_json(copy.path() / "config.json", R"({"rope_parameters": null, "rope_theta": 500, "dtype": null,
      "torch_dtype": "float32", "rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 0.5,
      "high_freq_factor": 2, "original_max_position_embeddings": 16}})");
  const std::string saved_on_windows = "\xEF\xBB\xBF" + read_file(copy.path() / "config.json") + "\r\n";
  std::ofstream(copy.path() / "config.json") << saved_on_windows;
  EXPECT_EQ(copy.open().shape.values, expected.values);
  EXPECT_EQ(copy.open().precision, Precision::bf16);
}

TEST(Config, FollowsTheKeysThatOverrideOthersInTransformers) {
  const auto settings_with = [](const char* name, const char* patch) {
    const Copy copy(name);
    patch_json(copy.path() / "config.json", patch);
    return copy.open().settings();
  };
  EXPECT_EQ(settings_with("gpt2", R"({"num_attention_heads": 7})").heads, 7);
  EXPECT_EQ(settings_with("llama", R"({"original_max_position_embeddings": 8})").rotary_original_positions,
            8);
  // These windows leave nothing out.
  EXPECT_NO_THROW(settings_with("llama", R"({"sliding_window": 32})"));
  EXPECT_NO_THROW(settings_with("qwen2", R"({"sliding_window": 8, "layer_types": null})"));
}

// `members` end with a comma, and replace those that a small model must have.
input::ModelShape hand_written(const std::string& type, const std::string& members) {
  auto config = nlohmann::json::parse(R"({"num_hidden_layers": 8, "hidden_size": 128,
      "num_attention_heads": 32, "intermediate_size": 9, "vocab_size": 100})");
  config.update(nlohmann::json::parse(fmt::format(R"({{{} "model_type": "{}"}})", members, type)));
  return interchange::read_config({config, "config.json"}, type);
}

// As published files have them, which leave much to transformers' defaults.
TEST(Config, FillsInWhatTransformersWould) {
  for (
      const auto& [type, members, key, value] : std::vector<std::array<std::string, 4>>{
          {"qwen3", "", "head_size", "128"},
          {"qwen3", R"("sliding_window": 8,)", "window", "0"},
          {"qwen3", R"("use_sliding_window": true, "max_window_layers": 6,)", "window_layers",
           "0,0,0,0,0,0,1,1"},
          {"qwen2", R"("use_sliding_window": true,)", "window", "0"},
          {"mistral", "", "window", "4096"},
          {"mistral", "", "kv_heads", "8"},
          {"mistral", R"("sliding_window": null,)", "window", "0"},
          {"smollm3", "", "rotary_layers", "1,1,1,0"},
          {"smollm3", R"("use_sliding_window": true, "sliding_window": 8,)", "window_layers", "0,0,0,1"},
          {"granite", "", "attention_multiplier", "1"},
          {"olmo3", R"("rope_theta": 9,)", "window_rotary_theta", "500000"},
          {"olmo3", "", "window_layers", "1,1,1,0"},
          {"phi3", R"("auto_map": {"AutoModel": "own.Model"}, "partial_rotary_factor": 0.5,)", "rotary_share",
           "0.5"},
          {"phi3",
           R"("max_position_embeddings": 16384, "rope_scaling": {"type": "su", "short_factor": [1, 1], "long_factor": [2, 3]},)",
           "rotary_factor", "4"},
          {"gemma2", "", "attention_multiplier", "0.0625"},
          {"gemma2", "", "padding_id", "0"},
          {"gemma2", R"("final_logit_softcapping": null,)", "logit_cap", "0"},
          {"gemma3_text", R"("attn_logit_softcapping": 50,)", "attention_cap", "0"},
          {"gemma3_text", R"("rope_local_base_freq": 77, "rope_theta": 9,)", "window_rotary_theta", "77"},
          {"gemma3_text", "", "window_layers", "1,1,1,1,1,0"},
          {"gpt_neox", R"("rotary_pct": 0.5, "rotary_emb_base": 77,)", "rotary_theta", "77"},
          {"llama", R"("pad_token_id": -1,)", "padding_id", "99"},
          {"llama", R"("rope_scaling": {"type": "dynamic", "factor": 2},)", "max_positions", "4096"},
          {"llama", R"("rope_scaling": {"type": "yarn", "factor": 9, "mscale": 2, "mscale_all_dim": 2},)",
           "rotary_multiplier", "1"}}) {
    EXPECT_EQ(hand_written(type, members).values.at("model." + key), value) << type << members;
  }
}

TEST(Config, NamesTheSlipsOfAHandWrittenFile) {
  for (
      const auto& [type, members, words] : std::vector<std::array<std::string, 3>>{
          {"qwen3", R"("rope_thetta": 9,)",
           R"("rope_thetta" has no effect on a qwen3 model; did you mean "rope_theta"?)"},
          {"qwen3", R"("rope_theta": 8, "ropeTheta": 9,)", R"(mean "rope_theta"?)"},
          {"gemma2", R"("tie_word_embedding": false,)", R"(mean "tie_word_embeddings"?)"},
          {"mistral", R"("sliding_windows": null,)", R"(mean "sliding_window"?)"},
          {"llama", R"("initialiser_range": 1,)", R"(mean "initializer_range"?)"},
          {"llama", R"("rope_scaling": {"rope_tpye": "linear", "factor": 2},)",
           R"("rope_scaling": "rope_tpye")"},
          {"llama", R"("rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fats": 9},)",
           R"(mean "beta_fast"?)"},
          {"olmo3", R"("rope_parameters": {"ful_attention": {"rope_theta": 9}},)",
           R"(mean "full_attention"?)"},
          {"olmo3", R"("rope_parameters": {"sliding_attention": {"rope_teta": 9}},)",
           R"("sliding_attention": "rope_teta")"},
          {"gemma3", R"("text_config": {"hiden_size": 8},)", R"("text_config": "hiden_size")"},
          {"gemma3", "", R"(for text alone, use "gemma3_text")"},
          {"qwen3", R"("num_attention_heads": 4,)",
           R"("num_key_value_heads" is missing, so it has transformers' default: model.kv_heads = 32 does not)"},
          {"qwen3", R"("head_dim": 15,)", R"("head_dim": model.head_size = 15 is odd)"},
          {"llama", R"("rms_norm_eps": null,)", R"("rms_norm_eps" is null or NaN)"},
          {"llama", R"("rope_theta": null,)", R"("rope_theta" is null or NaN)"},
          {"gemma2", R"("query_pre_attn_scalar": null,)", "is null or NaN"}}) {
    EXPECT_THAT([&] { hand_written(type, members); }, is_refused_with(words));
  }
}

// So the list of members that are read can lack none that an export writes.
TEST(Config, RefusesEachMemberOfAnExportWithALetterAdded) {
  for (const std::string& name : kRecordedModels) {
    const input::ModelShape shape = open_directory(recorded_model(name)).shape;
    const nlohmann::json written = interchange::write_config(shape, Precision::fp32).members;
    EXPECT_THAT(interchange::read_config({written, name}, name).warnings, IsEmpty());
    for (const auto& item : written.items()) {
      if (item.key().ends_with("dtype")) continue;
      nlohmann::json config = written;
      config[item.key() + "x"] = "other";
      EXPECT_THAT(
          [&] {
            interchange::read_config({config, name}, name);
          },
          is_refused_with('"' + item.key() + "\"?"));
    }
  }
}

TEST(Config, WarnsOfOtherMembersWithoutEffectUnlessTheyAreUsual) {
  for (const auto& [type, members, words] : std::vector<std::array<std::string, 3>>{
           {"qwen3", R"("num_experts": 8,)", R"("num_experts" has no effect on a qwen3 model)"},
           {"qwen3", R"("num_kv_heads": 8,)", R"("num_kv_heads" has no effect)"},
           {"llama", R"("rms_norm_epsilon": 0.1,)", R"(did you mean "rms_norm_eps"?)"},
           {"gpt_neox", R"("hidden_dropout_prob": 0, "rotary_pct": 1,)", R"(did you mean "hidden_dropout"?)"},
           {"mistral", R"("attention_bias": true,)", "attention_bias"},
           {"llama", R"("rope_scaling": {"factor": 2},)", R"("rope_scaling": "factor" has no effect)"},
           {"qwen3", R"("rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.9},)",
            "attn_factor"}}) {
    EXPECT_THAT(hand_written(type, members).warnings, ElementsAre(HasSubstr(words)));
  }
  for (const auto& [type, members] : std::vector<std::array<std::string, 2>>{
           {"llama", R"("_name_or_path": "a", "pretraining_tp": 1, "is_llama_config": true, "use_cache": true,
                "transformers.js_config": {}, "unsloth_fixed": true, "eod_token_id": 2, "top_k": 50,)"},
           {"gemma2", R"("sliding_window_size": 4096, "cache_implementation": "hybrid",)"},
           {"gemma3_text", R"("_sliding_window_pattern": 6, "attn_logit_softcapping": null,)"},
           {"qwen2", R"("rope_theta": null, "rope_parameters": {"rope_theta": 9}, "vocab_sizes": 100,)"}}) {
    EXPECT_THAT(hand_written(type, members).warnings, IsEmpty());
  }
}

TEST(Config, GivesTheLineAndColumnOfInvalidJson) {
  const Scratch scratch;
  for (const auto& [text, words] : std::vector<std::array<std::string, 2>>{
           {"{\n  \"a\": 1,\n}\n", "line 2, column 9 (a comma with nothing after it); correct it"},
           {"{\"a\": NaN,\r\n\"é\": [1, ]}", "line 2, column 8 (a comma with nothing after it); correct it"},
           {"{\n\"a\": True}", "line 2, column 6 (invalid literal); correct it"},
           {"// mine\n{}", "line 1, column 1 (a comment, which JSON does not have); correct it"},
           {"{\n\"a\": 1,", "; correct it, or download or copy it again"}}) {
    const fs::path file = scratch.write("config.json", text);
    EXPECT_THAT([&] { interchange::open_config(file); },
                ::testing::ThrowsMessage<InputError>(::testing::EndsWith(words)));
  }
}

TEST(Directory, TakesTheTextOfAModelThatAlsoSees) {
  for (const auto& [type, stem, prefix, one, another] : std::vector<std::array<std::string, 5>>{
           {"gemma3", "Gemma3", "language_model.model.", "vision_tower.", "model.multi_modal_projector."},
           {"gemma3", "Gemma3", "model.language_model.", "vision_tower.", "model.multi_modal_projector."},
           {"qwen3_5", "Qwen3_5", "model.language_model.", "model.visual.", "mtp."}}) {
    const Copy copy(type + "_text");
    const SavedModel text = open_directory(recorded_model(type + "_text"));
    if (type == "qwen3_5") {
      patch_json(
          copy.path() / "config.json",
          R"({"attn_output_gate": true, "full_attention_interval": 2, "layer_types": null, "mlp_only_layers": [],
                     "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1,
                     "rope_parameters": {"mrope_interleaved": true, "mrope_section": [1, 1, 0]}})");
    }
    nlohmann::json config = {{"model_type", type},
                             {"architectures", {stem + "ForConditionalGeneration"}},
                             {"text_config", nlohmann::json::parse(read_file(copy.path() / "config.json"))}};
    if (type == "qwen3_5") config["tie_word_embeddings"] = true;
    std::ofstream(copy.path() / "config.json") << config;
    copy.change_tensors([&, prefix = prefix, one = one, another = another](RawTensors& tensors) {
      for (const auto& [name, tensor] : std::exchange(tensors, {})) tensors[prefix + name.substr(6)] = tensor;
      tensors[one + "weight"] = tensors[another + "weight"] = tensors.begin()->second;
    });
    EXPECT_THAT(copy.open().shape.warnings, IsEmpty());
    EXPECT_EQ(copy.open().shape.values, text.shape.values);
    EXPECT_EQ(all_weights(copy.open()), all_weights(text));
  }
}

TEST(Config, RefusesByNameWhatItWouldComputeDifferently) {
  for (const auto& [name, patch, words] : std::vector<std::array<std::string, 3>>{
           {"llama", R"({"model_type": "mamba"})", R"("model_type" = "mamba")"},
           {"llama", R"({"architectures": ["LlamaForSequenceClassification"]})", "SequenceClassification"},
           {"llama", R"({"rope_parameters": {"rope_type": "axial"}})",
            R"("rope_type" = "axial" is not supported)"},
           {"phi3", R"({"rope_scaling": {"type": "linear", "factor": 2}})", R"("type" = "linear")"},
           {"phi3", R"({"rope_parameters": {"long_factor": [1]}})", R"("long_factor": model.longrope_long)"},
           {"phi3", R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
           {"qwen3_5_text", R"({"hidden_act": "gelu"})", R"("hidden_act" = "gelu" is not supported)"},
           {"qwen3_5_text", R"({"attn_output_gate": false})", "attn_output_gate"},
           {"qwen3_5_text", R"({"linear_key_head_dim": 512})",
            R"("linear_key_head_dim": model.delta_key_size)"},
           {"gemma2", R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
           {"gemma2", R"({"layer_types": ["full_attention", "linear_attention"]})",
            "for each of the 2 layers"},
           {"gemma3_text", R"({"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}})",
            "sliding_attention"},
           {"smollm3", R"({"no_rope_layers": [1]})", "no_rope_layers"},
           {"olmo2", R"({"auto_map": {"AutoModel": "own.Model"}})", "auto_map"},
           {"llama", R"({"rope_parameters": {"factor": null}})", R"("factor" is missing)"},
           {"llama", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {"llama", R"({"hidden_act": "relu"})", R"("hidden_act" = "relu")"},
           {"llama", R"({"quantization_config": {"bits": 4}})", "quantization_config"},
           {"llama", R"({"num_hidden_layers": 1e12})", R"("num_hidden_layers": model.layers = )"},
           {"llama", R"({"num_key_value_heads": 3})", R"("num_key_value_heads": model.kv_heads = 3)"},
           {"llama", R"({"hidden_size": "wide"})", R"("hidden_size" = "wide" must be a number)"},
           {"qwen2", R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
           {"gpt2", R"({"scale_attn_by_inverse_layer_idx": true})", "scale_attn_by_inverse_layer_idx"},
           {"gpt2", R"({"scale_attn_weights": false})", "scale_attn_weights"},
           {"gpt2", R"({"activation_function": "relu"})", R"("activation_function" = "relu")"},
           {"gpt2", R"({"n_head": 0})", "n_head"},
           {"llama", R"({"sliding_window": 8})", R"("sliding_window" = 8)"},
           {"llama", R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
           {"llama", R"({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}})", "per_layer_config"},
           {"llama", R"({"transformers_weights": "tuned.safetensors"})", "transformers_weights"},
           {"llama", R"({"configuration_files": ["config.5.0.0.json"]})", "configuration_files"},
           // The tensors are not those of the configuration.
           {"gpt2", R"({"n_layer": 3})", "has no tensor transformer.h.2."},
           {"gpt2", R"({"n_layer": 1})", "is not part of the gpt2 model"},
           {"gpt2", R"({"n_inner": 38})", "has the shape [21, 37], and config.json gives it [21, 38]"},
           {"qwen2", R"({"tie_word_embeddings": false})", "has no tensor lm_head.weight"},
           {"llama", R"({"tie_word_embeddings": true})", "differs from model.embed_tokens.weight"}}) {
    const Copy copy(name);
    patch_json(copy.path() / "config.json", patch);
    EXPECT_THAT([&] { copy.open(); }, is_refused_with(words));
  }
}

TEST(Directory, TakesGpt2WithoutItsPrefixWithMasksAndWithItsTiedOutput) {
  const Copy copy("gpt2");
  const std::string expected = all_weights(copy.open());
  copy.change_tensors([](RawTensors& tensors) {
    for (const auto& [name, tensor] : std::exchange(tensors, {}))
      tensors[name.substr(name.find('.') + 1)] = tensor;
    tensors["h.0.attn.bias"] = {"BOOL", {1, 1, 3, 3}, std::string(9, 1)};
    tensors["lm_head.weight"] = tensors["wte.weight"];
  });
  EXPECT_EQ(all_weights(copy.open()), expected);
  copy.change_tensors([](RawTensors& tensors) { tensors.erase("wte.weight"); });
  EXPECT_EQ(all_weights(copy.open()), expected);
  copy.change_tensors([](RawTensors& tensors) { tensors["ln_f.bias"].type = "I32"; });
  EXPECT_THAT([&] { copy.open(); }, is_refused_with(R"("ln_f.bias" has the dtype I32)"));
}

TEST(Directory, FindsOneRowInWhichATiedOutputDiffers) {
  const Copy copy("gpt2");
  copy.change_tensors([](RawTensors& tensors) {
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"];
    tensors["lm_head.weight"].bytes.back() ^= 1;
  });
  EXPECT_THAT([&] { copy.open(); }, is_refused_with("differs from transformer.wte.weight"));
}

// Beside its base, or with that in the hub's cache.
TEST(Peft, FindsTheBaseAndRefusesVariantsOfLoraByName) {
  const Copy copy("adapters/llama");
  const auto open = [&] { return interchange::open_model(comm::Communicator::self(), copy.path()); };
  const auto patch = [&](const std::string& members) {
    patch_json(copy.path() / "adapter_config.json", members);
  };
  const std::string merged =
      all_weights(interchange::open_model(comm::Communicator::self(), recorded_model("adapters/llama")));
  EXPECT_NE(merged, all_weights(open_directory(recorded_model("llama"))));

  patch(R"({"base_model_name_or_path": "lab/tiny"})");
  EXPECT_THAT(open, is_refused_with(R"("lab/tiny" is no model's directory)"));
  for (const char* folder : {"refs", "snapshots"})
    fs::create_directories(copy.beside("hub/models--lab--tiny") / folder);
  std::ofstream(copy.beside("hub/models--lab--tiny/refs/main")) << "abc";
  fs::copy(recorded_model("llama"), copy.beside("hub/models--lab--tiny/snapshots/abc"));
  ::setenv("HF_HUB_CACHE", copy.beside("hub").c_str(), 1);
  EXPECT_EQ(all_weights(open()), merged);
  ::unsetenv("HF_HUB_CACHE");
  fs::copy(recorded_model("llama"), copy.path(),
           fs::copy_options::skip_existing | fs::copy_options::recursive);
  EXPECT_EQ(all_weights(open()), merged);

  const std::string config = read_file(copy.path() / "adapter_config.json");
  for (const auto& [member, value, words] :
       std::vector<std::array<std::string, 3>>{{"use_dora", "true", "use_dora"},
                                               {"peft_type", R"("IA3")", "IA3"},
                                               {"bias", R"("all")", "bias"},
                                               {"modules_to_save", R"(["lm_head"])", "modules_to_save"},
                                               {"alpha_pattern", R"({"q_proj": 1})", "alpha_pattern"},
                                               {"init_lora_weights", R"("pissa")", "pissa"},
                                               {"of_the_future", "1", "of_the_future"},
                                               {"r", "2", "adapter_config.json gives it [2, "},
                                               {"r", "0", "from 1 to"},
                                               {"r", "3.5", "a whole number"},
                                               {"r", "null", R"("r" is null or NaN)"},
                                               {"lora_alpha", "null", R"("lora_alpha" is null or NaN)"},
                                               {"lora_alpha", "NaN", R"("lora_alpha" is null or NaN)"},
                                               {"lora_alpha", "Infinity", "must be from"},
                                               {"target_modules", R"(["q_proj"])", "leaves out"}}) {
    // Of two members with one name, the later counts.
    replace_file(copy.path() / "adapter_config.json",
                 fmt::format(R"({}, "{}": {}}})", config.substr(0, config.rfind('}')), member, value));
    EXPECT_THAT(open, is_refused_with(words));
  }
}

TEST(Advice, RefusesByNameWhatItCannotFollowUnlessThatIsIgnored) {
  const auto read = [](const std::string& json, const std::set<std::string>& ignored = {}) {
    interchange::read_advice(interchange::read_generation(json, "file"), 100, ignored);
  };
  for (const auto& [key, value] :
       std::vector<std::array<std::string, 2>>{{"num_beams", "4"},
                                               {"num_return_sequences", "2"},
                                               {"penalty_alpha", "0.6"},
                                               {"guidance_scale", "1.5"},
                                               {"dola_layers", R"("high")"},
                                               {"force_words_ids", "[[1]]"},
                                               {"token_healing", "true"},
                                               {"max_time", "9"},
                                               {"watermarking_config", "{}"},
                                               {"cache_implementation", R"("quantized")"},
                                               {"of_the_future", "1"},
                                               // Malformed ones.
                                               {"top_p", "1.5"},
                                               {"min_p", R"("low")"},
                                               {"max_new_tokens", "0"},
                                               {"no_repeat_ngram_size", "2.5"},
                                               {"suppress_tokens", "[100]"},
                                               {"bad_words_ids", "[1, 2]"},
                                               {"bad_words_ids", "[[]]"},
                                               {"sequence_bias", "[[1, 2]]"},
                                               {"stop_strings", R"([""])"},
                                               {"exponential_decay_length_penalty", "2"}}) {
    const std::string json = fmt::format(R"({{"{}": {}}})", key, value);
    const auto read_all = [&] { read(json); };
    EXPECT_THAT(read_all, is_refused_with("--ignore-key " + key));
    EXPECT_NO_THROW(read(json, {key})) << key;
  }
  EXPECT_NO_THROW(read(R"({"num_beams": 1, "guidance_scale": 1.0, "max_time": null, "length_penalty": 2,
                           "cache_implementation": "static", "do_sample": true, "penalty_alpha": 0.6})"));
}

TEST(Directory, FollowsLinksToShardsButNoNameThatLeavesIt) {
  const Copy copy("llama");
  const std::string expected = all_weights(copy.open());
  const fs::path shard = copy.path() / "model-00003-of-00003.safetensors";
  fs::rename(shard, copy.beside("blob"));
  EXPECT_THAT([&] { copy.open(); }, is_refused_with(R"(00003.safetensors" names a shard that is missing)"));
  fs::create_symlink("../blob", shard);
  EXPECT_EQ(all_weights(copy.open()), expected);

  for (const std::string& name : std::vector<std::string>{"../blob", copy.beside("blob"), "sub/../../blob"}) {
    patch_json(copy.path() / "model.safetensors.index.json",
               R"({"weight_map": {"lm_head.weight": ")" + name + "\"}}");
    EXPECT_THAT([&] { copy.open(); }, is_refused_with("leaves the model's directory"));
  }
}

TEST(Directory, VerificationFindsAWeightThatIsNotFinite) {
  const Copy copy("gpt2");
  EXPECT_NO_THROW(interchange::verify(comm::Communicator::self(), copy.open()));
  copy.change_tensors(
      [](RawTensors& tensors) { tensors["transformer.ln_f.bias"].bytes.replace(8, 4, 4, '\xff'); });
  EXPECT_THAT([&] { interchange::verify(comm::Communicator::self(), copy.open()); },
              is_refused_with("element 2 of final_norm.bias"));
}

TEST(Export, ReturnsTheTensorsAndSettingsThatWereImported) {
  for (const std::string& name : kRecordedModels) {
    for (const Index shard_bytes : {1 << 30, 12'000}) {
      const Copy copy(name);
      patch_json(copy.path() / "generation_config.json",
                 R"({"do_sample": true, "num_beams": 4, "eos_token_id": [3, 9]})");
      export_to(copy.beside("out"), copy.open(), shard_bytes);
      EXPECT_EQ(read_weights(copy.beside("out")), read_weights(copy.path())) << name;
      EXPECT_EQ(fs::exists(copy.beside("out/model.safetensors")), shard_bytes == 1 << 30);
      const SavedModel exported = open_directory(copy.beside("out"));
      EXPECT_EQ(exported.shape.values, copy.open().shape.values);
      EXPECT_EQ(nlohmann::json::parse(exported.generation.json).at("num_beams"), 4);
      EXPECT_THAT(exported.generation.stop_ids, ::testing::ElementsAre(3, 9));
    }
  }
}

TEST(Export, ReplacesOnlyAModelAndOnlyWhenAsked) {
  const Copy copy("llama");
  const fs::path out = copy.beside("out");
  fs::create_directory(out);
  export_to(out / "", copy.open(), 12'000);
  const SavedModel other = open_directory(recorded_model("gpt2"));
  EXPECT_THAT([&] { export_to(out, other); }, is_refused_with("--overwrite"));
  std::ofstream(out / "README.md") << "notes";
  EXPECT_THAT([&] { export_to(out, other, 1 << 30, true); }, is_refused_with("holds README.md"));
  EXPECT_EQ(read_weights(out), read_weights(copy.path()));
  fs::remove(out / "README.md");
  export_to(out, other, 1 << 30, true);
  EXPECT_EQ(read_weights(out), read_weights(other.path));
  EXPECT_EQ(std::distance(fs::directory_iterator(out.parent_path()), {}), 2);
}

TEST(Export, LeavesNothingBehindWhenAWeightDoesNotFit) {
  const Copy copy("gpt2");
  copy.change_tensors([](RawTensors& tensors) {
    const float large = 1e5;
    tensors["transformer.ln_f.bias"].bytes.replace(0, 4, reinterpret_cast<const char*>(&large), 4);
  });
  SavedModel model = copy.open();
  model.precision = Precision::fp16;
  EXPECT_THAT([&] { export_to(copy.beside("out"), model); },
              is_refused_with("final_norm.bias holds 100000, which is beyond the range of fp16"));
  EXPECT_EQ(std::distance(fs::directory_iterator(copy.beside("")), {}), 1);
}

TEST(Export, WritesAnArchitectureThatReadsBackAsTheModel) {
  const auto type_of = [](std::vector<std::string> keys) -> std::string {
    for (std::string& key : keys) key.insert(0, "--model.");
    const input::Parameters parameters(
        "data.path=a\ntrain.steps=1\noptimizer.lr=1\n[model]\nlayers=1\nhidden=24\nheads=4\nsequence="
        "8\nvocabulary=9",
        "a.ini", keys);
    try {
      return interchange::write_config(parameters.shape(), Precision::fp32).members["model_type"];
    } catch (const InputError& error) {
      return error.what();
    }
  };
  EXPECT_EQ(type_of({"dropout=0.1", "activation=squared-relu", "tied=false"}), "gpt2");
  EXPECT_EQ(type_of({"family=llama", "biases=mlp", "rotary_low_frequency=2"}), "llama");
  EXPECT_EQ(type_of({"family=llama", "biases=qkv"}), "qwen2");
  EXPECT_EQ(type_of({"norm=rms", "positions=rotary", "activation=swiglu"}), "llama");
  EXPECT_EQ(type_of({"positions=rotary"}), "gpt_neox");
  EXPECT_EQ(type_of({"family=llama", "window=4"}), "mistral");
  EXPECT_EQ(type_of({"family=llama", "logit_divisor=2"}), "granite");
  EXPECT_EQ(type_of({"family=llama", "head_size=8", "rotary_share=0.5"}), "phi3");
  EXPECT_EQ(type_of({"family=gemma2", "window=0"}), "gemma2");
  EXPECT_EQ(type_of({"family=olmo3", "window_rotary_theta=0"}), "olmo3");
  EXPECT_THAT(type_of({"family=qwen3", "logit_cap=9"}), HasSubstr("qwen3 needs model.logit_cap = 0;"));
  EXPECT_THAT(type_of({"positions=rotary", "kv_heads=2"}), HasSubstr("; gpt_neox needs model.kv_heads = 4"));
  EXPECT_THAT(type_of({"kv_heads=2"}), HasSubstr("gpt2 needs model.kv_heads = 4;"));
  EXPECT_THAT(type_of({"family=gemma2", "hidden=25", "head_size=6"}),
              HasSubstr("model.heads = 4 does not divide"));
}

input::Parameters starting_from(const std::string& name, std::vector<std::string> overrides) {
  overrides.insert(overrides.end(), {"--data.path=corpus", "--train.steps=1", "--optimizer.lr=1"});
  return {"[model]\nfrom = " + recorded_model(name).string(), "tune.ini", overrides,
          [](const Job& job) { return open_directory(job.model_from).shape; }};
}

TEST(ModelFrom, GivesTheShapeKeysTheirDefaults) {
  for (const std::string& name : kRecordedModels) {
    const input::Parameters parameters =
        starting_from(name, {"--model.vocabulary=257.0", "--model.dropout=0.25"});
    EXPECT_EQ(parameters.shape().values, open_directory(recorded_model(name)).shape.values);
    EXPECT_EQ(parameters.job().model.attention_dropout, 0.25);
    // A checkpoint's input is read without the source.
    EXPECT_EQ(input::Parameters(parameters.effective_text(), "input.ini", {}).shape().values,
              parameters.shape().values);
  }
  EXPECT_EQ(starting_from("gpt2", {"--model.sequence=8"}).job().model.max_positions, 32);
}

TEST(ModelFrom, RefusesContradictions) {
  EXPECT_EQ(starting_from("qwen2", {"--model.family=llama"}).job().model.biases, model::Biases::qkv);
  EXPECT_THAT([] { starting_from("qwen2", {"--model.family=gpt"}); }, is_refused_with("which has qwen2"));
  EXPECT_THAT(
      [] { starting_from("gpt2", {"--model.heads=7"}); },
      is_refused_with("model.heads = 7 contradicts " + recorded_model("gpt2").string() + ", which has 3"));
  EXPECT_THAT([] { starting_from("gpt2", {"--model.max_positions=64"}); }, is_refused_with("contradicts"));
  EXPECT_THAT([] { starting_from("gpt2", {"--model.sequence=33"}); }, is_refused_with("use at most 32"));
  EXPECT_THAT([] { starting_from("absent", {}); }, is_refused_with("tune.ini:2: model.from = "));
  EXPECT_THAT([] { starting_from("llama", {"--model.rotary_theta=1e6"}); },
              is_refused_with("--run.allow_changes=model.rotary_theta"));
  const model::Settings longer =
      starting_from("llama", {"--model.rotary_theta=1e6", "--model.max_positions=64",
                              "--run.allow_changes=model.rotary_theta"})
          .job()
          .model;
  EXPECT_EQ(longer.rotary_theta, 1e6);
  EXPECT_EQ(longer.max_positions, 64);

  // Another scaling takes nothing over from the old one.
  const std::vector<std::string> yarn = {"--model.rotary_scaling=yarn",
                                         "--run.allow_changes=model.rotary_scaling"};
  EXPECT_THAT([&] { starting_from("llama", yarn); },
              is_refused_with("needs model.rotary_original_positions"));
  EXPECT_NEAR(starting_from("qwen3", {"--model.rotary_factor=4", "--run.allow_changes=model.rotary_factor"})
                  .job()
                  .model.rotary_multiplier,
              1.1386, 1e-4);
  EXPECT_EQ(
      starting_from("gemma2", {"--model.window=0", "--run.allow_changes=model.window"}).job().model.window,
      0);
}

}  // namespace
}  // namespace lockstep::testing
