#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "core/error.hpp"
#include "core/file.hpp"
#include "text/added_tokens.hpp"
#include "text/byte_stream.hpp"
#include "text/definition.hpp"
#include "text/json.hpp"
#include "text/pieces.hpp"
#include "text/reader.hpp"
#include "text/signatures.hpp"
#include "text/tokenizer.hpp"
#include "text/tokenizer_classes.hpp"
#include "text/tokenizer_versions.hpp"

namespace lockstep::text {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr Index kLargestFile = Index{128} << 20;
constexpr std::string_view kVocabulary = "vocab.json";
constexpr std::string_view kSentencePieceModel = "tokenizer.model";

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

template <class Parse>
auto read_and_parse(const fs::path& path, Parse parse) {
  std::string text = read_text(path, kLargestFile);
  try {
    return parse(std::move(text));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}; correct the file, or copy it again", path.string(), error.what()));
  }
}

json read_object(const fs::path& path) {
  return read_and_parse(path, [](std::string text) {
    json object = parse_json(std::move(text));
    if (!object.is_object())
      throw InputError(fmt::format("a JSON {} in place of an object", object.type_name()));
    return object;
  });
}

json read_if_there(const fs::path& path) { return is_file(path) ? read_object(path) : json::object(); }

// The first line is a header, unless it is a merge.
void read_merges(const fs::path& path, Vocabulary& vocabulary) {
  const std::string text = read_text(path, kLargestFile);
  for (std::size_t at = 0, number = 1; at < text.size(); ++number) {
    std::string line = text.substr(at, text.find('\n', at) - at);
    at += line.size() + 1;
    line.erase(line.find_last_not_of(" \t") + 1);
    std::string joined = line;
    const bool is_merge = std::erase(joined, ' ') == 1 && vocabulary.contains(joined);
    if (is_merge) vocabulary.add_merge(line);
    if (is_merge || number == 1 || line.empty()) continue;
    throw InputError(
        fmt::format("{}:{}: {} is not two tokens that join to one of the vocabulary; use the vocab.json and "
                    "merges.txt of one model",
                    path.string(), number, excerpt(line)));
  }
}

Description describe_pair(const json& ids, const fs::path& merges) {
  Description description{.settings = {{"type", "pair"}, {"tokenizer", gpt2_tokenizer_file()}}};
  for (const auto& item : ids.items())
    description.vocabulary.add(item.key(), checked_id(item.value(), item.key()));
  read_merges(merges, description.vocabulary);
  return description;
}

// gpt2-merges.txt for gpt2-vocab.json.
fs::path merges_beside(const std::string& vocabulary) {
  if (!vocabulary.ends_with(kVocabulary)) return {};
  return vocabulary.substr(0, vocabulary.size() - kVocabulary.size()) + "merges.txt";
}

// tokenizer.json; or else vocab.json, or the only file whose name ends so; or else tokenizer.model.
fs::path main_file_in(const fs::path& directory) {
  if (is_file(directory / "tokenizer.json")) return directory / "tokenizer.json";
  std::vector<fs::path> pairs;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(directory, ignored)) {
    if (!is_file(merges_beside(file))) continue;
    if (file.filename() == kVocabulary) return file;
    pairs.push_back(file);
  }
  if (pairs.size() == 1) return pairs.front();
  return is_file(directory / kSentencePieceModel) ? directory / kSentencePieceModel : fs::path();
}

// Beside any of these, vocab.json and merges.txt are transformers' tokenizer, and not Megatron's.
bool is_of_transformers(const fs::path& directory) {
  constexpr std::array kNames = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                                 "config.json"};
  return std::ranges::any_of(kNames, [&](const char* name) { return is_file(directory / name); });
}

// The two files leave the splitting of text to the tokenizer's class.
void complete_gpt2_class(const fs::path& directory, const json& model, json& config) {
  json kind = member(config, "tokenizer_class");
  if (kind.is_null()) kind = member(model, "tokenizer_class");
  if (kind.is_null() || member(model, "model_type") == "qwen2") kind = member(model, "model_type");
  if (kind.is_string() && kind != "gpt2" && !kind.get<std::string>().starts_with("GPT2")) {
    throw InputError(fmt::format(
        "{} is for a {}, which vocab.json and merges.txt do not describe; add the model's tokenizer.json",
        directory.string(), excerpt(kind)));
  }
  for (const char* key : {"bos_token", "eos_token", "unk_token"}) config.emplace(key, "<|endoftext|>");
}

// These are judged here and not by define(), which must go on reading what datasets have recorded.
void refuse_unsupported(const fs::path& path, json config, const json& file) {
  // It asks for Tekken's pattern, and transformers saves it beside files that have that.
  const json& steps = member(member(file, "pre_tokenizer"), "pretokenizers");
  if (steps.is_array() && !steps.empty() && member(member(steps[0], "pattern"), "Regex") == tekken_pattern())
    config.erase("fix_mistral_regex");
  for (const char* key :
       {"auto_map", "fast_tokenizer_files", "fix_mistral_regex", "sanitize_control_tokens"}) {
    const json& value = member(config, key);
    if (value.empty() || value == false) continue;
    throw InputError(
        fmt::format(R"({}: "{}" = {} is not supported; remove it if the ids are right without it)",
                    path.string(), key, excerpt(value)));
  }
}

// Its names replace the config's. Its list follows the config's, or under the older key gives way to it.
void merge_special_tokens_map(const json& map, json& config) {
  constexpr const char* kNewer = "extra_special_tokens";
  const char* key = member(config, kNewer).empty() ? "additional_special_tokens" : kNewer;
  json listed = member(config, key);
  config.update(map);
  if (!listed.is_array() || listed.empty()) return;
  if (const json& more = member(map, kNewer); more.is_array()) {
    listed.insert(listed.end(), more.begin(), more.end());
    key = kNewer;
  }
  config[key] = std::move(listed);
}

// What transformers reads beside the tokenizer itself, and does not keep.
struct Surroundings {
  std::string class_name;
  json older_tokens = json::object();
};

Surroundings add_settings(const fs::path& directory, json& settings) {
  json config = read_if_there(directory / "tokenizer_config.json");
  refuse_unsupported(directory / "tokenizer_config.json", config, member(settings, "tokenizer"));
  const json model = read_if_there(directory / "config.json");
  Surroundings surroundings{class_of_tokenizer(config, model)};
  if (!config.contains("added_tokens_decoder")) {
    merge_special_tokens_map(read_if_there(directory / "special_tokens_map.json"), config);
    surroundings.older_tokens = read_if_there(directory / "added_tokens.json");
  }
  if (const fs::path chat = directory / "chat_template.jinja"; is_file(chat))
    config["chat_template"] = read_text(chat, kLargestFile);
  if (const fs::path tools = directory / "additional_chat_templates/tool_use.jinja"; is_file(tools)) {
    config["chat_template"] = {{{"name", "default"}, {"template", config.value("chat_template", "")}},
                               {{"name", "tool_use"}, {"template", read_text(tools, kLargestFile)}}};
  }
  if (settings["type"] == "pair" && is_of_transformers(directory)) {
    complete_gpt2_class(directory, model, config);
    settings["type"] = "hugging_face";
    surroundings.class_name = "GPT2Tokenizer";
  }
  settings["config"] = std::move(config);

  const json generation = read_if_there(directory / "generation_config.json");
  for (const json& id : member(generation, "eos_token_id")) settings["stop_tokens"].push_back(id);
  return surroundings;
}

SentencePieces read_sentencepiece(const fs::path& path) try {
  const std::string bytes = read_file(path, kLargestFile);
  if (std::optional<SentencePieces> model = parse_sentencepiece(bytes)) return std::move(*model);
  if (compression_of(bytes).empty()) refuse_other_kinds(bytes, path);
  throw InputError(fmt::format(
      "{} is not a whole SentencePiece model, and tiktoken's files are not supported; give a tokenizer.json",
      path.string()));
} catch (const std::system_error& error) {
  throw InputError(fmt::format("{} cannot be read: {}", path.string(), error.code().message()));
}

Description describe_json_file(const fs::path& path) {
  Description description = read_and_parse(path, parse_tokenizer_file);
  description.settings["type"] = "hugging_face";
  const json& file = description.settings["tokenizer"];
  if (member(file, "model").is_object()) return description;
  if (const fs::path merges = merges_beside(path); is_file(merges)) return describe_pair(file, merges);
  throw InputError(fmt::format("{} is not a tokenizer.json; if it is a vocabulary, give `{}`", path.string(),
                               name_of_pair(path, "MERGES")));
}

Description describe_file(const fs::path& path) {
  std::optional<SentencePieces> pieces;
  if (path.extension() == ".model") pieces = read_sentencepiece(path);
  Description description =
      pieces ? Description{.settings = {{"type", "hugging_face"}, {"config", json::object()}}}
             : describe_json_file(path);
  json& settings = description.settings;
  const bool has_usual_name = path.filename() == "tokenizer.json" || path.filename() == kVocabulary ||
                              path.filename() == kSentencePieceModel;
  const Surroundings surroundings =
      has_usual_name ? add_settings(path.parent_path(), settings) : Surroundings();
  try {
    if (pieces) convert_sentencepiece(*pieces, surroundings.class_name, description);
    convert_to_version_1(settings);
    if (!has_usual_name && !pieces) return description;
    follow_class(surroundings.class_name, description);
    gather_added_tokens(settings["tokenizer"], description.vocabulary, settings["config"],
                        surroundings.older_tokens);
    if (path.filename() != "tokenizer.json") add_template_from_config(description);
    return description;
  } catch (const InputError& error) {
    throw InputError(fmt::format("the tokenizer {}: {}", path.string(), error.what()));
  } catch (const json::exception&) {
    throw InputError(fmt::format("the tokenizer {} has a malformed added token or step; copy its files again",
                                 path.string()));
  }
}

Description describe(const std::string& name) {
  if (::strcasecmp(name.c_str(), "bytes") == 0) return {.settings = {{"type", "bytes"}}};
  std::error_code ignored;
  if (fs::is_directory(name, ignored)) {
    if (const fs::path file = main_file_in(name); !file.empty()) return describe_file(file);
    throw InputError(fmt::format(
        "{} holds no tokenizer.json, tokenizer.model, or one vocab.json with its merges.txt; add them",
        name));
  }
  if (fs::exists(name, ignored)) return describe_file(name);
  for (std::size_t comma = name.find(','); comma != std::string::npos; comma = name.find(',', comma + 1)) {
    if (comma != name.rfind(',') && !is_file(name.substr(0, comma))) continue;
    return describe_pair(read_object(name.substr(0, comma)), name.substr(comma + 1));
  }
  throw InputError(
      fmt::format("`{}` is not a file or a directory; give `bytes`, a model's directory, a tokenizer.json, "
                  "a tokenizer.model, or VOCAB,MERGES",
                  name));
}

}  // namespace

std::unique_ptr<Tokenizer> open_tokenizer(const std::string& name) {
  Description description = describe(name);
  try {
    return std::make_unique<Tokenizer>(define(std::move(description)));
  } catch (const InputError& error) {
    throw InputError(fmt::format("the tokenizer {}: {}", name, error.what()));
  }
}

bool holds_tokenizer(const std::string& directory) try {
  const fs::path file = main_file_in(directory);
  if (file.filename() == kSentencePieceModel) define(describe_file(file));
  return !file.empty();
} catch (const InputError&) {
  return false;  // files of several kinds have that name, and the model is of use without them
}

std::unique_ptr<Tokenizer> tokenizer_from_json(const std::string& json) try {
  return std::make_unique<Tokenizer>(define(parse_description(json)));
} catch (const InputError& error) {
  throw InputError(fmt::format("the recorded tokenizer: {}", error.what()));
}

}  // namespace lockstep::text
