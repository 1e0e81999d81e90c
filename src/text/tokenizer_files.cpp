#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "text/added_tokens.hpp"
#include "text/definition.hpp"
#include "text/json.hpp"
#include "text/reader.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::text {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr Index kLargestFile = Index{128} << 20;
constexpr std::string_view kVocabulary = "vocab.json";

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::string read_text(const fs::path& path) {
  std::string text;
  for (Reader reader(path); !reader.peek().empty();) {
    text += reader.next_piece();
    if (std::ssize(text) > kLargestFile) {
      throw InputError(fmt::format("{} is over {}, which no tokenizer's file is", path.string(),
                                   format_bytes(kLargestFile)));
    }
  }
  if (text.starts_with("version https://git-lfs")) {
    throw InputError(
        fmt::format("{} is a Git LFS pointer; fetch the file with `git lfs pull`", path.string()));
  }
  return text;
}

json read_object(const fs::path& path) {
  std::string text = read_text(path);
  try {
    json object = parse_json(std::move(text));
    if (!object.is_object())
      throw InputError(fmt::format("a JSON {} in place of an object", object.type_name()));
    return object;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}; copy the file again", path.string(), error.what()));
  }
}

json read_if_there(const fs::path& path) { return is_file(path) ? read_object(path) : json::object(); }

// The first line is a header, unless it is a merge.
json read_merges(const fs::path& path, const json& vocabulary) {
  const std::string text = read_text(path);
  json merges = json::array();
  for (std::size_t at = 0, number = 1; at < text.size(); ++number) {
    std::string line = text.substr(at, text.find('\n', at) - at);
    at += line.size() + 1;
    line.erase(line.find_last_not_of(" \t") + 1);
    std::string joined = line;
    const bool is_merge = std::erase(joined, ' ') == 1 && vocabulary.contains(joined);
    if (is_merge) merges.push_back(line);
    if (is_merge || number == 1 || line.empty()) continue;
    throw InputError(
        fmt::format("{}:{}: {} is not two tokens that join to one of the vocabulary; use the vocab.json and "
                    "merges.txt of one model",
                    path.string(), number, excerpt(line)));
  }
  return merges;
}

json describe_pair(json vocabulary, const fs::path& merges_path) {
  json merges = read_merges(merges_path, vocabulary);
  return {{"type", "pair"}, {"tokenizer", gpt2_tokenizer_file(std::move(vocabulary), std::move(merges))}};
}

// gpt2-merges.txt for gpt2-vocab.json.
fs::path merges_beside(const std::string& vocabulary) {
  if (!vocabulary.ends_with(kVocabulary)) return {};
  return vocabulary.substr(0, vocabulary.size() - kVocabulary.size()) + "merges.txt";
}

// tokenizer.json; or else vocab.json, or the only file whose name ends so.
fs::path main_file_in(const fs::path& directory) {
  if (is_file(directory / "tokenizer.json")) return directory / "tokenizer.json";
  std::vector<fs::path> pairs;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(directory, ignored)) {
    if (!is_file(merges_beside(file))) continue;
    if (file.filename() == kVocabulary) return file;
    pairs.push_back(file);
  }
  return pairs.size() == 1 ? pairs.front() : fs::path();
}

// Beside any of these, vocab.json and merges.txt are transformers' tokenizer, and not Megatron's.
bool is_of_transformers(const fs::path& directory) {
  constexpr std::array kNames = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                                 "config.json"};
  return std::ranges::any_of(kNames, [&](const char* name) { return is_file(directory / name); });
}

// The two files leave the splitting of text to the tokenizer's class.
void complete_gpt2_class(const fs::path& directory, json& config) {
  const json model = read_if_there(directory / "config.json");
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
void refuse_unsupported(const fs::path& path, const json& config) {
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

// What transformers reads beside the tokenizer itself.
void add_settings(const fs::path& directory, json& description) {
  json config = read_if_there(directory / "tokenizer_config.json");
  refuse_unsupported(directory / "tokenizer_config.json", config);
  json older_tokens = json::object();
  if (!config.contains("added_tokens_decoder")) {
    merge_special_tokens_map(read_if_there(directory / "special_tokens_map.json"), config);
    older_tokens = read_if_there(directory / "added_tokens.json");
  }
  if (const fs::path chat = directory / "chat_template.jinja"; is_file(chat))
    config["chat_template"] = read_text(chat);
  if (const fs::path tools = directory / "additional_chat_templates/tool_use.jinja"; is_file(tools)) {
    config["chat_template"] = {{{"name", "default"}, {"template", config.value("chat_template", "")}},
                               {{"name", "tool_use"}, {"template", read_text(tools)}}};
  }
  if (description["type"] == "pair" && is_of_transformers(directory)) {
    complete_gpt2_class(directory, config);
    description["type"] = "hugging_face";
  }
  try {
    gather_added_tokens(description["tokenizer"], config, older_tokens);
  } catch (const InputError& error) {
    throw InputError(fmt::format("the tokenizer {}: {}", directory.string(), error.what()));
  } catch (const json::exception&) {
    throw InputError(fmt::format("the tokenizer {} has a malformed added token; copy its files again",
                                 directory.string()));
  }
  description["config"] = std::move(config);

  const json generation = read_if_there(directory / "generation_config.json");
  for (const json& id : member(generation, "eos_token_id")) description["stop_tokens"].push_back(id);
}

json describe_file(const fs::path& path) {
  json file = read_object(path);
  json description;
  if (member(file, "model").is_object()) {
    description = {{"type", "hugging_face"}, {"tokenizer", std::move(file)}};
  } else if (const fs::path merges = merges_beside(path); is_file(merges)) {
    description = describe_pair(std::move(file), merges);
  } else {
    throw InputError(fmt::format("{} is not a tokenizer.json; if it is a vocabulary, give `{}`",
                                 path.string(), name_of_pair(path, "MERGES")));
  }
  if (path.filename() == "tokenizer.json" || path.filename() == kVocabulary)
    add_settings(path.parent_path(), description);
  return description;
}

json describe(const std::string& name) {
  if (::strcasecmp(name.c_str(), "bytes") == 0) return {{"type", "bytes"}};
  std::error_code ignored;
  if (fs::is_directory(name, ignored)) {
    if (const fs::path file = main_file_in(name); !file.empty()) return describe_file(file);
    throw InputError(fmt::format(
        "{} holds neither tokenizer.json nor one vocab.json with its merges.txt{}", name,
        is_file(fs::path(name) / "tokenizer.model") ? ", and SentencePiece's tokenizer.model is not supported"
                                                    : "; add them"));
  }
  if (name.ends_with(".model"))
    throw InputError(fmt::format(
        "{} is SentencePiece's or tiktoken's, which are not supported; give a tokenizer.json", name));
  if (fs::exists(name, ignored)) return describe_file(name);
  for (std::size_t comma = name.find(','); comma != std::string::npos; comma = name.find(',', comma + 1)) {
    if (comma != name.rfind(',') && !is_file(name.substr(0, comma))) continue;
    return describe_pair(read_object(name.substr(0, comma)), name.substr(comma + 1));
  }
  throw InputError(
      fmt::format("`{}` is not a file or a directory; give `bytes`, a model's directory, a tokenizer.json, "
                  "or VOCAB,MERGES",
                  name));
}

}  // namespace

std::unique_ptr<Tokenizer> open_tokenizer(const std::string& name) {
  const json description = describe(name);
  try {
    return std::make_unique<Tokenizer>(define(description));
  } catch (const InputError& error) {
    throw InputError(fmt::format("the tokenizer {}: {}", name, error.what()));
  }
}

bool holds_tokenizer(const std::string& directory) { return !main_file_in(directory).empty(); }

std::unique_ptr<Tokenizer> tokenizer_from_json(const std::string& json) try {
  return std::make_unique<Tokenizer>(define(parse_json(json)));
} catch (const InputError& error) {
  throw InputError(fmt::format("the recorded tokenizer: {}", error.what()));
}

}  // namespace lockstep::text
