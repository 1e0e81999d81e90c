#include "text/tokenizer_classes.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/pattern.hpp"
#include "text/pipeline.hpp"
#include "text/tokenizer_versions.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;
using PieceKind = SentencePieces::Kind;

constexpr const char* kSpaceSign = "\u2581";
constexpr const char* kLlamaClass = "LlamaTokenizer";
constexpr const char* kGemmaClass = "GemmaTokenizer";

json replace_step(const char* kind, const std::string& pattern, const std::string& content) {
  return {{"type", "Replace"}, {"pattern", {{kind, pattern}}}, {"content", content}};
}

json metaspace_step(const char* scheme) {
  return {{"type", "Metaspace"}, {"replacement", kSpaceSign}, {"prepend_scheme", scheme}, {"split", false}};
}

json sentencepiece_decoder(bool byte_fallback, bool has_prefix) {
  json steps = json::array({replace_step("String", kSpaceSign, " ")});
  if (byte_fallback) steps.push_back({{"type", "ByteFallback"}});
  steps.push_back({{"type", "Fuse"}});
  if (has_prefix) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  return {{"type", "Sequence"}, {"decoders", steps}};
}

void use_byte_fallback(Description& description, const json& usual_tokens) {
  description.settings["tokenizer"]["model"].update({{"byte_fallback", true},
                                                     {"fuse_unk", true},
                                                     {"ignore_merges", false},
                                                     {"dropout", nullptr},
                                                     {"unk_token", nullptr}});
  for (const auto& item : usual_tokens.items()) {
    if (description.vocabulary.contains(item.value().get<std::string>()))
      description.settings["config"].emplace(item.key(), item.value());
  }
}

void follow_llama(Description& description) {
  use_byte_fallback(description, {{"unk_token", "<unk>"}, {"bos_token", "<s>"}, {"eos_token", "</s>"}});
  const json& config = description.settings["config"];
  const bool has_prefix = member(config, "add_prefix_space") != false;
  const char* scheme = member(config, "legacy") == true ? "always" : "first";
  description.settings["tokenizer"].update({{"normalizer", nullptr},
                                            {"pre_tokenizer", metaspace_step(has_prefix ? scheme : "never")},
                                            {"decoder", sentencepiece_decoder(true, has_prefix)}});
}

void follow_gemma(Description& description) {
  use_byte_fallback(description, {{"unk_token", "<unk>"},
                                  {"bos_token", "<bos>"},
                                  {"eos_token", "<eos>"},
                                  {"pad_token", "<pad>"},
                                  {"mask_token", "<mask>"}});
  const json& unknown = member(description.settings["config"], "unk_token");
  json& file = description.settings["tokenizer"];
  file["model"]["unk_token"] = unknown.is_object() ? unknown.at("content") : unknown;
  // The class also splits at spaces, of which none are left by then.
  file.update({{"normalizer", replace_step("String", " ", kSpaceSign)},
               {"pre_tokenizer", nullptr},
               {"decoder", sentencepiece_decoder(true, false)}});
}

// Of a byte-level class only the prefix is taken. The rest is the file's, with which the model was trained.
void follow_byte_level_class(const std::string& name, std::vector<json> steps, Description& description) {
  constexpr std::array kClasses = {"GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer",
                                   "RobertaTokenizer"};
  const bool has_prefix = member(description.settings["config"], "add_prefix_space") == true;
  if (std::ranges::count(kClasses, name) == 0 || member(steps.back(), "add_prefix_space") == has_prefix)
    return;
  steps.back()["add_prefix_space"] = has_prefix;
  description.settings["tokenizer"]["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", steps}};
}

// Any two pieces that make a third are a merge. Llama's and Gemma's classes rank them by that one's id.
// Otherwise its score decides, and only normal pieces take part.
void derive_merges(const SentencePieces& model, bool by_score, Vocabulary& vocabulary) {
  const auto takes_part = [&](std::string_view text) {
    const std::int32_t id = vocabulary.find(text);
    return id != kNoToken && (!by_score || model.pieces[id].kind == PieceKind::normal);
  };
  std::vector<std::tuple<float, std::size_t, std::size_t>> merges;
  for (std::size_t id = 0; id < model.pieces.size(); ++id) {
    const std::string_view text = model.pieces[id].text;
    for (std::size_t at = takes_part(text) ? 1 : text.size(); at < text.size(); ++at) {
      if (!is_continuation(text[at]) && takes_part(text.substr(0, at)) && takes_part(text.substr(at)))
        merges.emplace_back(by_score ? -model.pieces[id].score : 0, id, at);
    }
  }
  std::ranges::sort(merges);
  for (const auto& [score, id, at] : merges) {
    const std::string_view text = model.pieces[id].text;
    vocabulary.add_merge(text.substr(0, at), text.substr(at));
  }
}

// The steps that give SentencePiece's own ids.
void follow_sentencepiece(const SentencePieces& model, json& file, json& config) {
  if (model.has_character_map) {
    throw InputError(fmt::format("SentencePiece's normalization rule {} is not supported; identity is",
                                 excerpt(model.normalization_rule)));
  }
  const bool is_legacy = config.value("legacy", json(true)) == true;
  json normalizers = json::array();
  if (model.remove_extra_whitespaces)
    normalizers = {replace_step("Regex", R"(\A +| +\z)", ""), replace_step("Regex", " {2,}", " ")};
  if (model.escape_whitespaces) normalizers.push_back(replace_step("String", " ", kSpaceSign));
  json pre_tokenizers = json::array();
  if (model.add_dummy_prefix) {
    const std::string sign = kSpaceSign;
    if (is_legacy) normalizers.push_back(replace_step("Regex", R"(\A)" + sign, sign + sign));
    pre_tokenizers.push_back(metaspace_step(is_legacy ? "always" : "first"));
    if (config.contains("added_tokens_decoder")) {
      for (json& token : config["added_tokens_decoder"]) token["normalized"] = false;
    }
  }

  std::vector<std::string> user_defined;
  for (const SentencePieces::Piece& piece : model.pieces) {
    if (piece.kind == PieceKind::user_defined) user_defined.push_back(piece.text);
  }
  std::ranges::stable_sort(user_defined, std::greater(), [](const std::string& text) { return text.size(); });
  std::string any;
  for (const std::string& text : user_defined) any += (any.empty() ? "" : "|") + regex_for(text);
  if (!any.empty()) {
    pre_tokenizers.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", any}}}, {"behavior", "Isolated"}, {"invert", false}});
  }

  file["normalizer"] = {{"type", "Sequence"}, {"normalizers", normalizers}};
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", pre_tokenizers}};
  file["decoder"] = sentencepiece_decoder(model.byte_fallback, model.add_dummy_prefix);
  file["model"].update(
      {{"byte_fallback", model.byte_fallback}, {"fuse_unk", true}, {"ignore_merges", !any.empty()}});
  if (model.unknown) file["model"]["unk_token"] = model.pieces[*model.unknown].text;
  for (const auto& [key, id] :
       {std::pair("unk_token", model.unknown), {"bos_token", model.begin}, {"eos_token", model.end}}) {
    if (id) config.emplace(key, model.pieces[*id].text);
  }
}

}  // namespace

std::string class_of_tokenizer(const json& config, const json& model) {
  // For these, the class that the files name does not count.
  constexpr std::array kPlainTypes = {"granite", "granitemoe", "ministral", "mistral", "mixtral",
                                      "olmo2",   "olmo3",      "phi3",      "phimoe"};
  const std::string type = member(model, "model_type").is_string() ? model["model_type"] : "";
  if (std::ranges::count(kPlainTypes, type) > 0) return {};
  for (const json* file : {&config, &model}) {
    if (!member(*file, "tokenizer_class").is_string()) continue;
    const std::string name = file->at("tokenizer_class");
    return name.ends_with("Fast") ? name.substr(0, name.size() - 4) : name;
  }
  if (type.starts_with("gemma")) return kGemmaClass;
  if (type.starts_with("qwen")) return "Qwen2Tokenizer";
  return type == "gpt2" || type == "gpt_neox" || type == "olmoe" ? "GPT2Tokenizer" : "";
}

void follow_class(const std::string& name, Description& description) {
  std::vector<json> steps =
      steps_of(member(description.settings["tokenizer"], "pre_tokenizer"), "pretokenizers");
  if (!steps.empty() && member(steps.back(), "type") == "ByteLevel") {
    follow_byte_level_class(name, std::move(steps), description);
  } else if (name == kLlamaClass) {
    follow_llama(description);
  } else if (name == kGemmaClass) {
    follow_gemma(description);
  }
}

void convert_sentencepiece(const SentencePieces& model, const std::string& name, Description& description) {
  constexpr std::size_t kLongestPiece = 256;
  if (model.algorithm != SentencePieces::Algorithm::bpe) {
    throw InputError(
        fmt::format("SentencePiece's {} model is not supported; BPE is",
                    model.algorithm == SentencePieces::Algorithm::unigram ? "Unigram" : "word or character"));
  }
  if (model.treat_whitespace_as_suffix) throw InputError("treat_whitespace_as_suffix is not supported");
  const bool has_own_steps = name == kLlamaClass || name == kGemmaClass;
  json& file = description.settings["tokenizer"] = {
      {"version", "1.0"},
      {"added_tokens", json::array()},
      {"model", {{"type", "BPE"}, {"vocab", json::object()}, {"merges", json::array()}}}};
  for (std::int32_t id = 0; const auto& [text, score, kind] : model.pieces) {
    if (text.size() > kLongestPiece || !is_utf8(text) || std::isnan(score))
      throw InputError(fmt::format("piece {} is damaged, or has over {} bytes", id, kLongestPiece));
    description.vocabulary.add(text, checked_id(id++, text));
    if (kind == PieceKind::control || (kind == PieceKind::user_defined && has_own_steps))
      file["added_tokens"].push_back(
          {{"content", text}, {"special", kind == PieceKind::control}, {"normalized", false}});
  }
  derive_merges(model, /*by_score=*/!has_own_steps, description.vocabulary);
  if (!has_own_steps) follow_sentencepiece(model, file, description.settings["config"]);
}

void add_template_from_config(Description& description) {
  json& file = description.settings["tokenizer"];
  const json& config = description.settings["config"];
  const auto ids_for = [&](const char* flag, const char* key) {
    const json& named = member(config, key);
    for (const json& token : file["added_tokens"]) {
      if (member(config, flag) == true &&
          token["content"] == (named.is_object() ? named.at("content") : named))
        return json::array({token["id"]});
    }
    return json::array();
  };
  const json before = ids_for("add_bos_token", "bos_token");
  const json after = ids_for("add_eos_token", "eos_token");
  if (!before.empty() || !after.empty()) file["post_processor"] = template_processor(before, after, file);
}

}  // namespace lockstep::text
