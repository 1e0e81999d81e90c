#include "text/description.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "text/json.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

// Takes the events of the library's parser, and builds JSON values of all but tokens and merges.
class DescriptionReader {
 public:
  // The text is the value of `place`, which is the description's settings or lies in them under `keys`.
  DescriptionReader(json& place, std::vector<std::string> keys, Vocabulary& vocabulary)
      : root_(place), keys_(std::move(keys)), vocabulary_(vocabulary) {}

  bool null() { return value(nullptr); }
  bool boolean(bool given) { return value(given); }
  bool number_integer(json::number_integer_t given) { return value(given); }
  bool number_unsigned(json::number_unsigned_t given) { return value(given); }
  bool number_float(json::number_float_t given, const std::string& /*text*/) { return value(given); }
  static bool binary(const json::binary_t& /*given*/) { return false; }
  static bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                          const json::exception& /*error*/) {
    return false;
  }

  bool string(const std::string& given) {
    if (within_ == Within::merges) {
      vocabulary_.add_merge(given);
    } else if (within_ == Within::pair) {
      if (++parts_ == 1) key_ = given;
      if (parts_ == 2) vocabulary_.add_merge(key_, given);
    } else {
      value(given);
    }
    return true;
  }

  bool key(const std::string& given) {
    key_ = given;
    return true;
  }

  bool start_object(std::size_t /*size*/) {
    open(json::object());
    if (is_at("vocab")) within_ = Within::tokens;
    return open_.size() <= kDeepest;
  }

  bool start_array(std::size_t /*size*/) {
    if (within_ == Within::merges) {
      within_ = Within::pair;
      parts_ = 0;
      return true;
    }
    open(json::array());
    if (is_at("merges")) within_ = Within::merges;
    return open_.size() <= kDeepest;
  }

  bool end_object() {
    within_ = Within::settings;
    open_.pop_back();
    if (!open_.empty()) keys_.pop_back();
    return true;
  }

  bool end_array() {
    if (within_ != Within::pair) return end_object();
    if (parts_ != 2) refuse_merge();
    within_ = Within::merges;
    return true;
  }

 private:
  enum class Within : std::uint8_t { settings, tokens, merges, pair };
  static constexpr std::size_t kDeepest = 256;

  [[noreturn]] static void refuse_merge() { throw InputError("a merge is not a pair of tokens"); }

  bool is_at(std::string_view key) const {
    return keys_.size() == 3 && keys_[0] == "tokenizer" && keys_[1] == "model" && keys_[2] == key;
  }

  json* place(json given) {
    if (within_ == Within::tokens) {
      vocabulary_.add(key_, checked_id(given, key_));
      return nullptr;
    }
    if (within_ != Within::settings) refuse_merge();
    if (open_.empty()) return &(root_ = std::move(given));
    json& parent = *open_.back();
    return parent.is_array() ? &parent.emplace_back(std::move(given)) : &(parent[key_] = std::move(given));
  }

  bool value(json given) {
    place(std::move(given));
    return true;
  }

  void open(json empty) {
    if (!open_.empty()) keys_.push_back(open_.back()->is_array() ? "" : key_);
    open_.push_back(place(std::move(empty)));
  }

  json& root_;
  std::vector<std::string> keys_;  // of the open objects and arrays
  Vocabulary& vocabulary_;
  std::vector<json*> open_;
  std::string key_;  // the last one, or the left part of a merge
  Within within_ = Within::settings;
  int parts_ = 0;
};

void read_object_into(const std::string& text, json& place, std::vector<std::string> keys,
                      Vocabulary& vocabulary) {
  DescriptionReader reader(place, std::move(keys), vocabulary);
  if (text.find('\0') != std::string::npos || !json::sax_parse(text, &reader)) {
    parse_json(text);  // says what is wrong, and where
    throw InputError("invalid JSON (NaN or Infinity)");
  }
  if (!place.is_object()) throw InputError(fmt::format("a JSON {} in place of an object", place.type_name()));
}

void append_escaped(std::string& text, std::string_view spelling) {
  const auto is_plain = [](unsigned char byte) { return byte >= ' ' && byte != '"' && byte != '\\'; };
  if (std::ranges::all_of(spelling, is_plain)) {
    text += spelling;
  } else {
    const std::string quoted = json(spelling).dump();
    text.append(quoted, 1, quoted.size() - 2);
  }
}

// The object without its last brace, ready for the value of one more key.
std::string with_open_key(json object, const char* key) {
  object.erase(key);
  std::string text = object.dump();
  text.pop_back();
  return fmt::format(R"({}{}"{}":)", text, object.empty() ? "" : ",", key);
}

void append_tokenizer_file(std::string& text, json file, const Vocabulary& vocabulary) {
  file["model"].erase("vocab");
  text += with_open_key(file, "model") + with_open_key(file["model"], "merges") + '[';
  // Every version of the library reads "left right", but that cannot hold a token with a space.
  bool as_pairs = false;
  for (std::size_t rank = 0; rank < vocabulary.merge_count() && !as_pairs; ++rank)
    as_pairs = vocabulary.merge(rank).joined.find(' ') != std::string_view::npos;
  for (std::size_t rank = 0; rank < vocabulary.merge_count(); ++rank) {
    const Vocabulary::Pair merge = vocabulary.merge(rank);
    if (rank > 0) text += ',';
    append_escaped(text += as_pairs ? "[\"" : "\"", merge.left);
    append_escaped(text += as_pairs ? "\",\"" : " ", merge.right);
    text += as_pairs ? "\"]" : "\"";
  }
  text += R"(],"vocab":{)";
  for (std::size_t number = 0; number < vocabulary.size(); ++number) {
    const auto [spelling, id] = vocabulary.token(number);
    append_escaped(text += number > 0 ? ",\"" : "\"", spelling);
    text.append("\":").append(std::to_string(id));
  }
  text += "}}}";
}

}  // namespace

Description parse_description(const std::string& text) {
  Description description;
  read_object_into(text, description.settings, {}, description.vocabulary);
  return description;
}

Description parse_tokenizer_file(const std::string& text) {
  Description description;
  read_object_into(text, description.settings["tokenizer"], {"tokenizer"}, description.vocabulary);
  return description;
}

std::string json_of(const Description& description) {
  if (!description.settings.contains("tokenizer")) return description.settings.dump();
  std::string text = with_open_key(description.settings, "tokenizer");
  append_tokenizer_file(text, description.settings["tokenizer"], description.vocabulary);
  text += '}';
  return text;
}

std::string tokenizer_file_of(json file, const Vocabulary& vocabulary) {
  std::string text;
  append_tokenizer_file(text, std::move(file), vocabulary);
  return text;
}

}  // namespace lockstep::text
