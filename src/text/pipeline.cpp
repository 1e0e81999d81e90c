#include "text/pipeline.hpp"

#include <fmt/core.h>

#include "core/error.hpp"
#include "text/json.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

[[noreturn]] void refuse(std::string_view what, const json& value) {
  throw InputError(
      fmt::format("{} {} is not supported; the byte-level BPE of GPT-2, SmolLM2, Qwen2 and Llama 3 is", what,
                  excerpt(value)));
}

// An absent key means `usual`.
void require(const json& step, const char* place, const char* key, const json& wanted, const json& usual) {
  const json& value = member(step, key).is_null() ? usual : member(step, key);
  if (value != wanted) refuse(fmt::format("{}.{} =", place, key), value);
}

bool is_a(const json& step, const char* type) { return member(step, "type") == type; }

// The steps of a part that is absent, a single step or a Sequence.
std::vector<json> steps_of(const json& part, const char* list) {
  if (part.is_null()) return {};
  return is_a(part, "Sequence") ? part.at(list).get<std::vector<json>>() : std::vector<json>(1, part);
}

void check_model(const json& model) {
  require(model, "model", "type", "BPE", member(model, "merges").is_array() ? "BPE" : "without merges");
  require(model, "model", "byte_fallback", false, false);
  require(model, "model", "dropout", 0, 0);
  require(model, "model", "continuing_subword_prefix", "", "");
  require(model, "model", "end_of_word_suffix", "", "");
  if (!member(model, "unk_token").is_null()) require(model, "model", "fuse_unk", false, false);
}

Splitting splitting_of_pattern(const json& split) {
  require(split, "pre_tokenizer", "behavior", "Isolated", nullptr);
  require(split, "pre_tokenizer", "invert", false, false);
  const std::string before = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})";
  const std::string after = R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const json& pattern = member(member(split, "pattern"), "Regex");
  if (pattern == before + after) return Splitting::qwen2;
  if (pattern == before + "{1,3}" + after) return Splitting::llama3;
  refuse("the pre_tokenizer's pattern", member(split, "pattern"));
}

Splitting splitting_of(const json& pre_tokenizer) {
  const std::vector<json> steps = steps_of(pre_tokenizer, "pretokenizers");
  for (const json& step : steps) {
    if (!is_a(step, "ByteLevel") && !is_a(step, "Digits") && !is_a(step, "Split")) {
      refuse("the pre_tokenizer", member(step, "type"));
    }
  }
  if (!steps.empty() && is_a(steps.back(), "ByteLevel")) {
    require(steps.back(), "pre_tokenizer", "add_prefix_space", false, true);
    const bool gpt2 = member(steps.back(), "use_regex") != false;
    if (steps.size() == 1) return gpt2 ? Splitting::gpt2 : Splitting::none;
    if (steps.size() == 2 && !gpt2 && is_a(steps[0], "Split")) return splitting_of_pattern(steps[0]);
    if (steps.size() == 2 && gpt2 && is_a(steps[0], "Digits")) {
      require(steps[0], "pre_tokenizer", "individual_digits", true, false);
      return Splitting::smollm2;
    }
  }
  refuse("the pre_tokenizer", pre_tokenizer);
}

// A template may put one token before the text, and nothing after it.
std::optional<std::int32_t> begin_of_text_in(const json& post_processor) {
  std::optional<std::int32_t> begin;
  for (const json& step : steps_of(post_processor, "processors")) {
    if (is_a(step, "ByteLevel")) continue;
    if (!is_a(step, "TemplateProcessing")) refuse("the post_processor", member(step, "type"));
    const json& parts = step.at("single");
    const bool ends_with_text = !parts.empty() && parts.back().contains("Sequence");
    if (ends_with_text && parts.size() == 1) continue;
    if (!ends_with_text || parts.size() != 2 || begin) refuse("the post_processor's template", parts);
    const std::string name = parts.at(0).at("SpecialToken").at("id");
    const json& ids = step.at("special_tokens").at(name).at("ids");
    if (ids.size() != 1) refuse("the post_processor's prefix", ids);
    begin = ids.at(0).get<std::int32_t>();
  }
  return begin;
}

}  // namespace

void read_pipeline(const json& file, Definition& definition) {
  check_model(file.at("model"));
  for (const json& step : steps_of(member(file, "normalizer"), "normalizers")) {
    if (!is_a(step, "NFC")) refuse("the normalizer", member(step, "type"));
    definition.nfc = true;
  }
  definition.splitting = splitting_of(member(file, "pre_tokenizer"));
  definition.begin_of_text = begin_of_text_in(member(file, "post_processor"));
  require(member(file, "decoder"), "decoder", "type", "ByteLevel", "ByteLevel");
}

}  // namespace lockstep::text
