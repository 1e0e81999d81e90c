#include "text/pipeline.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/error.hpp"
#include "text/json.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

constexpr std::size_t kMostSteps = 32;
constexpr std::size_t kLongestInsertion = 32;

[[noreturn]] void refuse(std::string_view what, const json& value) {
  throw InputError(fmt::format("{} {} is not supported", what, excerpt(value)));
}

// An absent key means `usual`.
void require(const json& step, const char* place, const char* key, const json& wanted, const json& usual) {
  const json& value = member(step, key).is_null() ? usual : member(step, key);
  if (value != wanted) refuse(fmt::format("{}.{} =", place, key), value);
}

bool is_a(const json& step, const char* type) { return member(step, "type") == type; }

template <class Choice>
Choice chosen(std::string_view what, const json& name, const std::map<json, Choice>& choices) {
  if (!choices.contains(name)) refuse(what, name);
  return choices.at(name);
}

Pattern pattern_of(const json& step) {
  const json& pattern = step.at("pattern");
  return pattern.contains("String") ? Pattern::of_string(pattern["String"])
                                    : Pattern::of_regex(pattern.at("Regex"));
}

std::string insertion_of(const json& step, const char* key) {
  std::string text = step.at(key);
  if (text.size() > kLongestInsertion)
    refuse(fmt::format("a {} of over {} bytes such as", key, kLongestInsertion), text);
  return text;
}

std::string character_of(const json& step, const char* key) {
  std::string text = step.at(key);
  if (only_code_of(text) < 0) refuse(fmt::format("{} =", key), text);
  return text;
}

Metaspace metaspace_of(const json& step) {
  using Scheme = Metaspace::Scheme;
  const json scheme =
      member(step, "add_prefix_space") == false ? "never" : step.value("prepend_scheme", "always");
  return {character_of(step, "replacement"),
          chosen<Scheme>("prepend_scheme =", scheme,
                         {{"always", Scheme::always}, {"first", Scheme::first}, {"never", Scheme::never}})};
}

Behavior behavior_of(const json& name) {
  return chosen<Behavior>("behavior =", name,
                          {{"Isolated", Behavior::isolated},
                           {"Removed", Behavior::removed},
                           {"Contiguous", Behavior::contiguous},
                           {"MergedWithPrevious", Behavior::merged_with_previous},
                           {"MergedWithNext", Behavior::merged_with_next}});
}

void read_model(const json& model, Definition& definition) {
  const json type = model.value("type", json(member(model, "merges").is_array() ? "BPE" : "without merges"));
  if (type != "BPE") throw InputError(fmt::format("the model {} is not supported; BPE is", excerpt(type)));
  require(model, "model", "dropout", 0, 0);
  require(model, "model", "continuing_subword_prefix", "", "");
  require(model, "model", "end_of_word_suffix", "", "");
  definition.byte_fallback = member(model, "byte_fallback") == true;
  definition.fuse_unknown = member(model, "fuse_unk") == true;
  definition.ignore_merges = member(model, "ignore_merges") == true;
}

Normalization normalization_of(const json& step) {
  if (is_a(step, "Lowercase")) return Lowercase();
  if (is_a(step, "Strip")) return StripSpaces{step.at("strip_left"), step.at("strip_right")};
  if (is_a(step, "Prepend")) return Prepend{insertion_of(step, "prepend")};
  if (is_a(step, "Replace")) return Replace{pattern_of(step), insertion_of(step, "content")};
  return chosen<Form>("the normalizer", member(step, "type"),
                      {{"NFC", Form::nfc}, {"NFD", Form::nfd}, {"NFKC", Form::nfkc}, {"NFKD", Form::nfkd}});
}

void add_pre_tokenization(const json& step, Definition& definition) {
  std::vector<PreTokenization>& steps = definition.pre_tokenizer;
  if (definition.byte_level) refuse("after ByteLevel, the pre_tokenizer", member(step, "type"));
  if (is_a(step, "ByteLevel")) {
    if (definition.byte_fallback) refuse("beside byte_fallback, the pre_tokenizer", "ByteLevel");
    definition.byte_level = true;
    if (member(step, "add_prefix_space") != false)
      steps.emplace_back(Metaspace{" ", Metaspace::Scheme::always});
    if (member(step, "use_regex") != false)
      steps.emplace_back(Split{Pattern::of_regex(std::string(kGpt2Pattern))});
  } else if (is_a(step, "Split")) {
    steps.emplace_back(
        Split{pattern_of(step), behavior_of(step.at("behavior")), member(step, "invert") == true});
  } else if (is_a(step, "Metaspace")) {
    const Metaspace metaspace = metaspace_of(step);
    steps.emplace_back(metaspace);
    if (member(step, "split") != false)
      steps.emplace_back(Split{Pattern::of_string(metaspace.replacement), Behavior::merged_with_next});
  } else if (is_a(step, "Digits")) {
    const bool apart = member(step, "individual_digits") == true;
    steps.emplace_back(Split{Pattern::of_regex(apart ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (is_a(step, "Punctuation")) {
    // The library's table is that of Unicode 8, in which two more characters were punctuation.
    steps.emplace_back(Split{Pattern::of_regex(R"([[\p{P}&&\p{Age=8.0}]\x{166d}\x{111c9}!-/:-@\[-`{-~])"),
                             behavior_of(step.value("behavior", "Isolated"))});
  } else {
    refuse("the pre_tokenizer", member(step, "type"));
  }
}

// Where each byte is a token whatever its neighbours, pieces would only stand in the way of cuts.
void drop_needless_splits(Definition& definition) {
  const auto only_cuts = [](const PreTokenization& step) {
    const auto* split = std::get_if<Split>(&step);
    return split != nullptr && split->behavior != Behavior::removed;
  };
  if (definition.description.vocabulary.merge_count() == 0 && !definition.ignore_merges &&
      !definition.fuse_unknown && !definition.byte_fallback &&
      std::ranges::all_of(definition.pre_tokenizer, only_cuts)) {
    definition.pre_tokenizer.clear();
  }
}

void set_once(std::optional<std::int32_t>& token, const json& ids) {
  if (token || ids.size() != 1)
    refuse("more than one token at an end of the post_processor's template, as", ids);
  token = checked_id(ids.at(0), "the post_processor's token");
}

// It may put one token before the text, and one after it.
void read_post_processor(const json& step, Definition& definition) {
  if (is_a(step, "ByteLevel")) return;
  if (is_a(step, "RobertaProcessing") || is_a(step, "BertProcessing")) {
    set_once(definition.begin_of_text, json::array({step.at("cls").at(1)}));
    return set_once(definition.end_of_text, json::array({step.at("sep").at(1)}));
  }
  if (!is_a(step, "TemplateProcessing")) refuse("the post_processor", member(step, "type"));
  int texts = 0;
  for (const json& part : step.at("single")) {
    if (part.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = part.at("SpecialToken").at("id");
    set_once(texts == 0 ? definition.begin_of_text : definition.end_of_text,
             step.at("special_tokens").at(name).at("ids"));
  }
  if (texts != 1) refuse("the post_processor's template", step["single"]);
}

Decoding decoding_of(const json& step) {
  if (is_a(step, "ByteLevel")) return ByteLevel();
  if (is_a(step, "ByteFallback")) return ByteFallback();
  if (is_a(step, "Fuse")) return Fuse();
  if (is_a(step, "Strip")) return StripEnds{character_of(step, "content"), step.at("start"), step.at("stop")};
  if (is_a(step, "Replace")) return Replace{pattern_of(step), insertion_of(step, "content")};
  if (is_a(step, "Metaspace")) return metaspace_of(step);
  refuse("the decoder", member(step, "type"));
}

}  // namespace

std::vector<json> steps_of(const json& part, const char* list) {
  if (part.is_null()) return {};
  if (!is_a(part, "Sequence")) return std::vector<json>(1, part);
  std::vector<json> steps;
  for (const json& item : part.at(list)) {
    for (json& step : steps_of(item, list)) steps.push_back(std::move(step));
    if (steps.size() > kMostSteps) throw InputError(fmt::format("it has over {} {}", kMostSteps, list));
  }
  return steps;
}

void read_pipeline(const json& file, Definition& definition) {
  read_model(file.at("model"), definition);
  for (const json& step : steps_of(member(file, "normalizer"), "normalizers"))
    definition.normalizer.push_back(normalization_of(step));
  for (const json& step : steps_of(member(file, "pre_tokenizer"), "pretokenizers"))
    add_pre_tokenization(step, definition);
  drop_needless_splits(definition);
  for (const json& step : steps_of(member(file, "post_processor"), "processors"))
    read_post_processor(step, definition);
  for (const json& step : steps_of(member(file, "decoder"), "decoders"))
    definition.decoder.push_back(decoding_of(step));
  if (member(file, "decoder").is_null())
    definition.decoder.push_back(definition.byte_level ? Decoding(ByteLevel()) : Decoding(SpaceBetween()));
}

}  // namespace lockstep::text
