// What a GGUF file says. `tools/benchmark gguf` shows that llama.cpp computes the same from such files.
#include <fcntl.h>
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <sstream>

#include "core/error.hpp"
#include "core/file.hpp"
#include "interchange/gguf/export.hpp"
#include "interchange/gguf/tensors.hpp"
#include "support/gguf_file.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {
namespace {

namespace gguf = interchange::gguf;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pointwise;
using ::testing::ThrowsMessage;

class Gguf : public ::testing::Test {
 protected:
  using Json = nlohmann::json;

  static interchange::SavedModel open(const std::filesystem::path& path) {
    return interchange::open_model(comm::Communicator::self(), path);
  }

  // From [model] keys, as in "family=llama window=5".
  static input::ModelShape shape_of(const std::string& keys) {
    std::map<std::string, input::Translated> given;
    std::istringstream words("layers=4 hidden=32 heads=4 sequence=64 vocabulary=1000 " + keys);
    for (std::string word; words >> word;)
      given["model." + word.substr(0, word.find('='))] = {word.substr(word.find('=') + 1), word};
    return input::settle_shape("the model", given);
  }

  // All of its weights are 1.
  interchange::SavedModel ones(const std::string& keys) const {
    interchange::SavedModel model{.path = "ones", .shape = shape_of(keys)};
    const std::vector<float> values(32'000, 1);
    const auto file = std::make_shared<File>(
        scratch.write("ones", {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}),
        O_RDONLY);
    const model::ParameterList parameters = model::make_model(model.settings()).parameters;
    for (const model::Parameter& parameter : parameters)
      model.weights[parameter.name] = {{.file = file, .rows = parameter.rows(), .cols = parameter.cols()}};
    return model;
  }

  GgufFile exported(const interchange::SavedModel& model, std::optional<Precision> weights = {}) {
    const interchange::Export request{
        .path = scratch / "model.gguf", .precision = model.precision, .overwrite = true};
    caveats = gguf::export_model(comm::Communicator::self(), model, request, weights).caveats;
    return read_gguf(request.path);
  }

  // With a tokenizer.json of tests/data/tokenizers, changed at some JSON pointers.
  GgufFile with_tokenizer(const std::string& name, const std::string& changes = "{}") {
    Json description = {{"type", "hugging_face"},
                        {"tokenizer", Json::parse(read_file(data / "tokenizers" / name))}};
    const Json parsed = Json::parse(changes);
    for (const auto& change : parsed.items()) description[Json::json_pointer(change.key())] = change.value();
    interchange::SavedModel model = ones("family=llama");
    model.tokenizer = text::tokenizer_from_json(description.dump());
    return exported(model);
  }

  const std::filesystem::path data = std::filesystem::path(LOCKSTEP_SOURCE_DIR) / "tests/data";
  Scratch scratch;
  gguf::Caveats caveats;
};

TEST_F(Gguf, HasTheTensorsAndValuesThatTheGgufPackageWrites) {
  for (const Precision weights : {Precision::q8_0, Precision::q4_0}) {
    const GgufFile ours = exported(open(data / "gguf"), weights);
    const GgufFile theirs = read_gguf(data / "gguf" / (std::string(name_of(weights)) + ".gguf"));
    EXPECT_EQ(ours.tensors.size(), theirs.tensors.size());
    for (const auto& [name, tensor] : theirs.tensors) EXPECT_TRUE(ours.tensors.at(name) == tensor) << name;
    for (const auto& item : theirs.values.items()) {
      EXPECT_EQ(ours.values.at(item.key()), item.value()) << item.key();
      EXPECT_EQ(ours.types.at(item.key()), theirs.types.at(item.key())) << item.key();
    }
    EXPECT_THAT(caveats, ElementsAre(HasSubstr("blk.0.ffn_down.weight stay in bf16")));
  }
}

TEST_F(Gguf, QuantisesATiedTableFinelyAndLearnedPositionsNotAtAll) {
  const RawTensors tensors = exported(ones("family=gpt"), Precision::q4_0).tensors;
  EXPECT_EQ(tensors.at("token_embd.weight").type, "Q8_0");
  EXPECT_EQ(tensors.at("position_embd.weight").type, "F32");
  EXPECT_EQ(tensors.at("blk.3.attn_qkv.weight").type, "Q4_0");
  EXPECT_FALSE(tensors.contains("output.weight"));
  EXPECT_THAT([&] { exported(open(recorded_model("llama")), Precision::q8_0); },
              ThrowsMessage<InputError>(HasSubstr("no matrix whose rows are a multiple of 32")));
}

TEST_F(Gguf, TakesAnArchitectureThatComputesTheModel) {
  for (const auto& [keys, expected] : std::map<std::string, std::string>{
           {"family=gpt", "gpt2"},
           {"family=gpt positions=rotary", "gptneox"},
           {"family=gpt_neox", "gptneox"},
           {"family=gpt_neox parallel_residual=false activation=squared-relu", "nemotron"},
           {"family=llama", "llama"},
           {"family=llama qk_norm=head", "qwen3"},
           {"family=llama rotary_share=0.5", "phi3"},
           {"family=llama rotary_layers=1,1,1,0", "smollm3"},
           {"family=llama rotary_layers=1,0", "granite_swa"},
           {"family=llama rotary_scaling=dynamic rotary_factor=2 rotary_original_positions=64", "llama"},
           {"family=mistral window=64", "llama"},
           {"family=mistral window=63", "granite_swa"},
           {"family=qwen2", "qwen2"},
           {"family=qwen2 head_size=4", "llama"},
           {"family=granite", "granite"},
           {"family=olmo3", "olmo2"},
           {"family=gemma2", "gemma2"},
           {"family=gemma3_text", "gemma3"}})
    EXPECT_EQ(gguf::choose_architecture(shape_of(keys)).name, expected) << keys;
}

TEST_F(Gguf, RefusesWhatNoneComputesByItsKey) {
  const std::string yarn = " rotary_scaling=yarn rotary_factor=2 rotary_original_positions=32 ";
  // The last key is to blame.
  for (const std::string& keys : std::vector<std::string>{
           "family=gpt norm=rms",
           "family=gpt head_size=4",
           "family=gpt window=5",
           "family=gpt_neox rotary_layers=1,0",
           "family=llama norm_placement=both",
           "family=llama qk_norm=whole",
           "family=llama activation=gelu",
           "family=llama positions=learned",
           "family=llama parallel_residual=true",
           "family=llama logit_cap=3",
           "family=llama attention_cap=3",
           "family=llama layers=513",
           "family=llama biases=all rotary_share=0.5",
           "family=llama rotary_factor=2 rotary_original_positions=32 rotary_scaling=dynamic",
           "family=qwen3 biases=attention",
           "family=qwen3 window=5",
           "family=qwen3" + yarn + "yarn_beta_fast=8",
           "family=qwen3 rotary_factor=2 rotary_scaling=llama3",
           "family=olmo3 window_rotary_theta=7",
           "family=olmo3" + yarn + "window_rotary_theta=0",
           "family=gemma2 tied=false",
           "family=gemma2 attention_cap=0",
           "family=gemma3_text" + yarn + "rotary_multiplier=2"}) {
    std::string blamed = keys.substr(keys.rfind(' ') + 1);
    blamed.replace(blamed.find('='), 1, " = ");
    EXPECT_THAT([&] { gguf::choose_architecture(shape_of(keys)); },
                ThrowsMessage<InputError>(HasSubstr("lacks model." + blamed + ";")))
        << keys;
  }
}

TEST_F(Gguf, StatesOrFoldsEachMultiplier) {
  const std::string keys =
      " head_size=16 tied=true embedding_multiplier=2 attention_multiplier=0.75 residual_multiplier=5 "
      "logit_divisor=4";
  const auto expect_values = [&](const std::string& family, const std::map<std::string, float>& changed,
                                 float others) {
    const GgufFile file = exported(ones("family=" + family + keys));
    for (const auto& [name, tensor] : file.tensors) {
      const std::string module = name.substr(name.starts_with("blk.") ? 6 : 0);
      const float usual = module.ends_with("norm.weight") ? others : 1;
      EXPECT_THAT(tensor.floats(),
                  ::testing::Each(FloatNear(changed.contains(module) ? changed.at(module) : usual, 1e-6)))
          << family << ' ' << name;
    }
    return file.values;
  };
  expect_values("llama",
                {{"token_embd.weight", 2},
                 {"attn_q.weight", 3},
                 {"attn_output.weight", 5},
                 {"ffn_down.weight", 5},
                 {"output_norm.weight", 0.125}},
                1);
  // Its norms multiply by 1 + their gains, and llama.cpp multiplies its embeddings by the root of 32.
  const float embedding = 2 / std::sqrt(32.0F);
  expect_values("gemma3_text",
                {{"token_embd.weight", embedding},
                 {"attn_q_norm.weight", 6},
                 {"post_attention_norm.weight", 10},
                 {"post_ffw_norm.weight", 10},
                 {"output_norm.weight", 0.5F / embedding}},
                2);
  const Json values = expect_values("granite", {}, 1);
  EXPECT_EQ(values.at("granite.embedding_scale"), 2);
  EXPECT_EQ(values.at("granite.attention.scale"), 0.75);
  EXPECT_EQ(values.at("granite.residual_scale"), 5);
  EXPECT_EQ(values.at("granite.logit_scale"), 4);
}

TEST_F(Gguf, SuppliesWhatAnArchitectureDemands) {
  const RawTensors neox = exported(ones("family=gpt_neox biases=none tied=true")).tensors;
  EXPECT_TRUE(neox.at("output.weight") == neox.at("token_embd.weight"));
  EXPECT_EQ(neox.at("blk.3.attn_qkv.bias").floats(), std::vector<float>(96));
  EXPECT_EQ(neox.at("blk.3.ffn_up.bias").floats(), std::vector<float>(128));
  EXPECT_THAT(caveats, ElementsAre(HasSubstr("GELU")));

  const GgufFile windowed = exported(ones("family=smollm3 window=5 window_layers=0,1"));
  EXPECT_EQ(windowed.values.at("granite_swa.attention.sliding_window"), 5);
  EXPECT_EQ(windowed.values.at("granite_swa.attention.sliding_window_pattern"),
            Json({false, true, false, true}));
  EXPECT_EQ(windowed.values.at("granite_swa.attention.rope_pattern"), Json({true, true, true, false}));
  EXPECT_THAT(windowed.tensors.at("blk.0.attn_sinks.weight").floats(), ::testing::Each(::testing::Lt(-1e20)));
  EXPECT_THAT(caveats, IsEmpty());
}

TEST_F(Gguf, GivesARotaryScalingByKeysOrByTables) {
  const Json yarn =
      exported(ones("family=qwen2 rotary_scaling=yarn rotary_factor=4 rotary_original_positions=16")).values;
  EXPECT_EQ(yarn.at("qwen2.rope.scaling.type"), "yarn");
  EXPECT_EQ(yarn.at("qwen2.rope.scaling.factor"), 4);
  EXPECT_EQ(yarn.at("qwen2.rope.scaling.original_context_length"), 16);
  EXPECT_FALSE(yarn.contains("qwen2.rope.scaling.attn_factor"));

  // In 32 positions, the first pair turns more than four times, and the others less than once.
  const GgufFile llama3 = exported(ones("family=llama rotary_factor=8 rotary_original_positions=32"));
  EXPECT_THAT(llama3.tensors.at("rope_freqs.weight").floats(), Pointwise(FloatNear(1e-5), {1, 8, 8, 8}));
  EXPECT_FALSE(llama3.values.contains("llama.rope.scaling.factor"));

  const GgufFile phi3 =
      exported(ones("family=phi3 rotary_share=0.5 rotary_scaling=longrope rotary_multiplier=1.5 "
                    "rotary_original_positions=16 longrope_short=1,2 longrope_long=3,4"));
  EXPECT_THAT(phi3.tensors.at("rope_factors_short.weight").floats(), Pointwise(FloatNear(1e-5), {1, 2}));
  EXPECT_THAT(phi3.tensors.at("rope_factors_long.weight").floats(), ElementsAre(3, 4));
  EXPECT_EQ(phi3.values.at("phi3.rope.scaling.attn_factor"), 1.5);
  EXPECT_THAT(caveats, ElementsAre(HasSubstr("--ctx-size 16")));
}

TEST_F(Gguf, NamesATokenizerByItsSteps) {
  for (const auto& [name, changes, pre] : std::vector<std::array<std::string, 3>>{
           {"gpt2", "{}", "gpt-2"},
           {"smollm2", "{}", "smollm"},
           {"llama3", "{}", "llama-bpe"},
           {"llama3", R"({"/tokenizer/model/ignore_merges": false})", "dbrx"},
           {"qwen2", R"({"/tokenizer/added_tokens/1/normalized": false})", "qwen2"}}) {
    const Json values = with_tokenizer(name + "/tokenizer.json", changes).values;
    EXPECT_EQ(values.at("tokenizer.ggml.model"), "gpt2");
    EXPECT_EQ(values.at("tokenizer.ggml.pre"), pre);
    EXPECT_EQ(values.at("tokenizer.ggml.add_bos_token"), name == "llama3");
    EXPECT_EQ(caveats.size(), name == "qwen2" ? 1 : 0) << "for NFC";
    const Json model = Json::parse(read_file(data / "tokenizers" / name / "tokenizer.json")).at("model");
    for (const auto& token : model.at("vocab").items())
      ASSERT_EQ(values.at("tokenizer.ggml.tokens").at(token.value().get<int>()), token.key());
    EXPECT_EQ(values.at("tokenizer.ggml.merges").size(), model.at("merges").size());
  }
}

TEST_F(Gguf, HasATokenForEachRowAndTheStopsAndTheTemplate) {
  interchange::SavedModel model = ones("family=llama vocabulary=259");
  model.tokenizer = text::open_tokenizer("bytes")->with_chat_template("{{ bos_token }}!");
  model.generation =
      interchange::read_generation(R"({"eos_token_id": [10, 256, 7], "temperature": 0.5})", "");
  const Json values = exported(model).values;
  const Json& tokens = values.at("tokenizer.ggml.tokens");
  const Json& types = values.at("tokenizer.ggml.token_type");
  EXPECT_EQ(Json({tokens[32], tokens[256], tokens[258]}), Json({"Ġ", "<|endoftext|>", "[PAD258]"}));
  EXPECT_EQ(Json({types[32], types[256], types[258]}), Json({1, 3, 5}));
  EXPECT_EQ(values.at("tokenizer.ggml.suppress_tokens"), Json({257, 258}));
  EXPECT_EQ(values.at("tokenizer.ggml.eos_token_id"), 256);
  EXPECT_EQ(values.at("tokenizer.ggml.eot_token_id"), 10);
  EXPECT_EQ(values.at("tokenizer.ggml.eom_token_id"), 7);
  EXPECT_EQ(values.at("tokenizer.chat_template"), "{% set bos_token = '' %}{{ bos_token }}!");
  EXPECT_EQ(values.at("general.sampling.temp"), 0.5);

  model.generation.stop_ids.push_back(8);
  EXPECT_THAT([&] { exported(model); },
              ThrowsMessage<InputError>(HasSubstr("stops at the ids 256, 10, 7, 8")));
}

TEST_F(Gguf, ScoresCharactersInTheOrderOfTheirMergesWhereThatGivesTheSameIds) {
  Json vocabulary = {{"a", 0}, {"b", 1}, {" ", 2}, {"ab", 3}, {"b ", 4}, {"c", 5}};
  for (int byte = 0; byte < 256; ++byte) vocabulary[fmt::format("<0x{:02X}>", byte)] = 6 + byte;
  const auto values_with = [&](const Json& tokens) {
    return with_tokenizer("variants/characters.json",
                          R"({"/tokenizer/pre_tokenizer": null, "/tokenizer/added_tokens": [],
        "/config/eos_token": "c", "/tokenizer/model/merges": [["b", " "], ["a", "b"]], "/tokenizer/model/vocab": )" +
                              tokens.dump() + "}")
        .values;
  };
  const Json scored = values_with(vocabulary);
  EXPECT_EQ(scored.at("tokenizer.ggml.model"), "llama");
  EXPECT_EQ(scored.at("tokenizer.ggml.add_space_prefix"), false);
  EXPECT_EQ(scored.at("tokenizer.ggml.tokens")[4], "b▁");
  EXPECT_GT(scored.at("tokenizer.ggml.scores")[4], scored.at("tokenizer.ggml.scores")[3]);
  EXPECT_EQ(scored.at("tokenizer.ggml.token_type")[6], 6);

  vocabulary["ba"] = 262;  // which scores would make, and the merges never do
  EXPECT_EQ(values_with(vocabulary).at("tokenizer.ggml.merges"), Json({"b ▁", "a b"}));
}

TEST_F(Gguf, RefusesATokenizerThatWouldGiveOtherIds) {
  const std::string bytes = "gpt2/tokenizer.json";
  const std::string characters = "variants/characters.json";
  for (const auto& [name, changes, words] : std::vector<std::array<std::string, 3>>{
           {bytes, R"({"/tokenizer/normalizer": {"type": "Lowercase"}})", "Lowercase"},
           {bytes, R"({"/tokenizer/pre_tokenizer/add_prefix_space": true})", R"("add_prefix_space":true)"},
           {bytes, R"({"/tokenizer/pre_tokenizer/use_regex": false})", R"("use_regex":false)"},
           {bytes, R"({"/tokenizer/model/ignore_merges": true, "/tokenizer/model/vocab/zzz": 950})",
            "ignore_merges = true"},
           {bytes, R"({"/tokenizer/added_tokens/0/lstrip": true})", R"("lstrip" on the added token)"},
           {bytes, R"({"/tokenizer/added_tokens/0/rstrip": true})", R"("rstrip" on the added token)"},
           {bytes, R"({"/config/added_tokens_decoder": {"950": {"content": "a<|end"}}})", "can overlap"},
           {"qwen2/tokenizer.json", "{}", R"("<think>>" and "<think>")"},
           {characters, "{}", "joins a line to its end"},
           {characters, R"({"/tokenizer/pre_tokenizer/prepend_scheme": "always"})",
            R"(prepend_scheme "always")"},
           {characters, R"({"/tokenizer/pre_tokenizer/split": true})", R"("split":true)"}}) {
    EXPECT_THAT([&] { with_tokenizer(name, changes); }, ThrowsMessage<InputError>(HasSubstr(words)))
        << changes;
    EXPECT_FALSE(std::filesystem::exists(scratch / "model.gguf"));
  }
}

}  // namespace
}  // namespace lockstep::testing
