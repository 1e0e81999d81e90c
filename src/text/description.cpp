#include "text/description.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "text/json_cursor.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

// Builds JSON values of all but tokens and merges.
class DescriptionReader {
 public:
  DescriptionReader(std::string_view text, Vocabulary& vocabulary) : cursor_(text), vocabulary_(vocabulary) {
    vocabulary.reserve(text.size());
  }

  // `keys` lead to the model.
  json read_whole(std::initializer_list<std::string_view> keys) {
    json whole = read_towards_model(keys);
    cursor_.expect_end();
    if (!whole.is_object())
      throw InputError(fmt::format("a JSON {} in place of an object", whole.type_name()));
    return whole;
  }

 private:
  json read_towards_model(std::span<const std::string_view> keys) {
    if (cursor_.peek() != '{') return cursor_.take_value();
    json object = json::object();
    cursor_.for_each_member([&](std::string_view key) {
      json& value = object[std::string(key)];
      if (keys.empty()) {
        value = read_in_model(key);
      } else {
        value = key == keys.front() ? read_towards_model(keys.subspan(1)) : cursor_.take_value();
      }
    });
    return object;
  }

  json read_in_model(std::string_view key) {
    if (key == "vocab" && cursor_.peek() == '{') {
      cursor_.for_each_member(
          [&](std::string_view token) { vocabulary_.add(token, checked_id(cursor_.take_value(), token)); });
      return json::object();
    }
    if (key == "merges" && cursor_.peek() == '[') {
      cursor_.for_each_element([&] { read_merge(); });
      return json::array();
    }
    return cursor_.take_value();
  }

  void read_merge() {
    if (cursor_.peek() == '"') return vocabulary_.add_merge(cursor_.take_string(storage_[0]));
    if (cursor_.peek() != '[') refuse_merge();
    std::array<std::string_view, 2> parts;
    std::size_t count = 0;
    cursor_.for_each_element([&] {
      if (count == parts.size() || cursor_.peek() != '"') refuse_merge();
      parts[count] = cursor_.take_string(storage_[count]);
      ++count;
    });
    if (count < parts.size()) throw InputError(kNoPair);
    vocabulary_.add_merge(parts[0], parts[1]);
  }

  [[noreturn]] void refuse_merge() {
    cursor_.take_value();  // the text may be cut short there
    throw InputError(kNoPair);
  }

  static constexpr const char* kNoPair = "a merge is not a pair of tokens";

  JsonCursor cursor_;
  Vocabulary& vocabulary_;
  std::array<std::string, 2> storage_;
};

// Appends short strings, in a fraction of the time that std::string takes for each.
class Appender {
 public:
  explicit Appender(std::string& text) : text_(text), size_(text.size()) {}
  Appender(const Appender&) = delete;
  Appender& operator=(const Appender&) = delete;
  ~Appender() { text_.resize(size_); }

  Appender& plain(std::string_view part) {
    std::ranges::copy(part, room_for(part.size()));
    size_ += part.size();
    return *this;
  }

  // As the inside of a JSON string.
  Appender& escaped(std::string_view part) {
    char* end = room_for(part.size());
    for (const char byte : part) {
      if (static_cast<unsigned char>(byte) < ' ' || byte == '"' || byte == '\\') {
        const std::string quoted = json(part).dump();
        return plain(std::string_view(quoted).substr(1, quoted.size() - 2));
      }
      *end++ = byte;
    }
    size_ += part.size();
    return *this;
  }

 private:
  char* room_for(std::size_t bytes) {
    if (size_ + bytes > text_.size()) text_.resize(size_ + bytes + 4096);
    return text_.data() + size_;
  }

  std::string& text_;
  std::size_t size_;
};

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
  constexpr std::size_t kAroundEntry = 12;  // bytes, as a rule
  text.reserve(text.size() + vocabulary.spelling_bytes() +
               kAroundEntry * (vocabulary.size() + vocabulary.merge_count()));
  // Every version of the library reads "left right", but that cannot hold a token with a space.
  bool as_pairs = false;
  for (std::size_t rank = 0; rank < vocabulary.merge_count() && !as_pairs; ++rank)
    as_pairs = vocabulary.merge(rank).joined.find(' ') != std::string_view::npos;
  Appender out(text);
  for (std::size_t rank = 0; rank < vocabulary.merge_count(); ++rank) {
    const Vocabulary::Pair merge = vocabulary.merge(rank);
    if (rank > 0) out.plain(",");
    if (as_pairs) {
      out.plain("[\"").escaped(merge.left).plain("\",\"").escaped(merge.right).plain("\"]");
    } else {
      out.plain("\"").escaped(merge.left).plain(" ").escaped(merge.right).plain("\"");
    }
  }
  out.plain(R"(],"vocab":{)");
  for (std::size_t number = 0; number < vocabulary.size(); ++number) {
    const auto [spelling, id] = vocabulary.token(number);
    if (number > 0) out.plain(",");
    const fmt::format_int digits(id);
    out.plain("\"").escaped(spelling).plain("\":").plain({digits.data(), digits.size()});
  }
  out.plain("}}}");
}

}  // namespace

Description parse_description(const std::string& text) {
  Description description;
  if (!is_utf8(text)) JsonCursor(text).refuse();
  description.settings = DescriptionReader(text, description.vocabulary).read_whole({"tokenizer", "model"});
  return description;
}

Description parse_tokenizer_file(const std::string& text) {
  Description description;
  description.settings["tokenizer"] = DescriptionReader(text, description.vocabulary).read_whole({"model"});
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
