#include "text/tokenizer_versions.hpp"

#include <fmt/core.h>

#include <string>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/pipeline.hpp"
#include "text/regex_syntax.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

// A regular expression now names its syntax.
json with_plain_patterns(const json& part, const char* list) {
  std::vector<json> steps = steps_of(part, list);
  for (json& step : steps) {
    const json regex = member(member(step, "pattern"), "Regex");
    if (regex.is_null()) continue;
    step["pattern"]["Regex"] = regex.at("pattern");
    if (regex.at("syntax") == "oniguruma") continue;
    const std::string peculiarity = parse_regex(regex["pattern"].get<std::string>()).peculiarity;
    if (regex["syntax"] != "fancy_regex" || !peculiarity.empty()) {
      throw InputError(fmt::format(R"({} in the syntax {} is not supported; write it for "oniguruma")",
                                   peculiarity.empty() ? "a pattern" : peculiarity,
                                   excerpt(regex["syntax"])));
    }
  }
  return {{"type", "Sequence"}, {list, std::move(steps)}};
}

json metaspace_for(const json& piece_normalizer) {
  json step = {{"type", "Metaspace"}, {"replacement", " "}, {"prepend_scheme", "always"}, {"split", false}};
  if (member(piece_normalizer, "type") == "PrefixSpace") return step;
  if (member(piece_normalizer, "type") != "Metaspace" ||
      piece_normalizer.value("whitespace_match", "only_space") != "only_space") {
    throw InputError(fmt::format("the piece_normalizer {} is not supported", excerpt(piece_normalizer, 200)));
  }
  step.update({{"replacement", piece_normalizer.at("replacement")},
               {"prepend_scheme", piece_normalizer.at("prepend")}});
  return step;
}

// ByteLevel's three jobs have become a prefix, a Split and an option of the model.
void convert_pre_tokenizer(json& file) {
  json pre_tokenizer = with_plain_patterns(member(file, "pre_tokenizer"), "pretokenizers");
  json& steps = pre_tokenizer["pretokenizers"];
  json prefix = member(file, "piece_normalizer");
  if (member(file["model"], "byte_level") == true) {
    json last = {
        {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", false}};
    if (!steps.empty() && member(member(steps.back(), "pattern"), "Regex") == kGpt2Pattern &&
        steps.back().value("behavior", "Isolated") == "Isolated") {
      last["use_regex"] = true;
      steps.erase(steps.size() - 1);
    }
    if (steps.empty() && member(prefix, "type") == "PrefixSpace") {
      last["add_prefix_space"] = true;
      prefix = nullptr;
    }
    steps.push_back(last);
  }
  if (!prefix.is_null()) steps.insert(steps.begin(), metaspace_for(prefix));
  for (json& step : steps) {
    if (member(step, "type") != "Split") continue;
    step.emplace("behavior", "Isolated");
    step.emplace("invert", false);
  }
  file["pre_tokenizer"] = std::move(pre_tokenizer);
  file["model"].erase("byte_level");
  file.erase("piece_normalizer");
}

void convert_decoder(json& file) {
  json& decoder = file["decoder"];
  if (decoder.is_null()) return;
  decoder = with_plain_patterns(decoder, "decoders");
  for (json& step : decoder["decoders"]) {
    if (member(step, "type") == "ByteLevel")
      step.update({{"add_prefix_space", true}, {"trim_offsets", true}});
  }
}

void convert_post_processor(json& file) {
  json& processor = file["post_processor"];
  if (member(processor, "type") != "TemplateProcessing") return;
  json before = json::array();
  json after = json::array();
  json* side = &before;
  for (const json& part : processor.at("single")) {
    if (part.contains("seq")) side = &after;
    for (const json& id : member(part, "ids")) side->push_back(id);
  }
  processor = template_processor(before, after, file);
}

}  // namespace

json template_processor(const json& before, const json& after, const json& file) {
  json tokens = json::object();
  const auto add_tokens = [&](json& parts, const json& ids, int type) {
    for (const json& id : ids) {
      std::string name = id.dump();
      for (const json& token : member(file, "added_tokens")) {
        if (member(token, "id") == id) name = token.at("content");
      }
      tokens[name] = {{"id", name}, {"ids", json::array({id})}, {"tokens", json::array({name})}};
      parts.push_back({{"SpecialToken", {{"id", name}, {"type_id", type}}}});
    }
  };
  const auto with_text = [&](json parts, const char* text, int type) {
    add_tokens(parts, before, type);
    parts.push_back({{"Sequence", {{"id", text}, {"type_id", type}}}});
    add_tokens(parts, after, type);
    return parts;
  };
  if (before.size() > 1 || after.size() > 1)
    throw InputError("more than one token at an end of the post_processor's template is not supported");
  const json single = with_text(json::array(), "A", 0);
  const json pair = with_text(single, "B", 1);
  return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", tokens}};
}

void convert_to_version_1(json& settings) {
  json& file = settings["tokenizer"];
  const json version = member(file, "version");
  if (version.is_null() || version == "1.0") return;
  if (version != "2.0")
    throw InputError(
        fmt::format("version {} of tokenizer.json is not supported; 1.0 and 2.0 are", excerpt(version)));
  file["version"] = "1.0";
  file["normalizer"] = with_plain_patterns(member(file, "normalizer"), "normalizers");
  convert_pre_tokenizer(file);
  convert_post_processor(file);
  convert_decoder(file);
  for (const auto& item : member(file, "role_to_token").items())
    settings["config"].emplace(item.key(), item.value());
  file.erase("role_to_token");
}

}  // namespace lockstep::text
