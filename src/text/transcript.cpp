#include "text/transcript.hpp"

#include <algorithm>
#include <chrono>
#include <limits>
#include <optional>

#include "text/jinja/builtins.hpp"
#include "text/jinja/printing.hpp"

namespace lockstep::text {
namespace {

// No UTF-8 has it, so it can stand for the < of </think>.
constexpr char kShield = '\xff';

// Llama 3.2's template falls back on this day when there is no clock.
constexpr std::chrono::year_month_day kUsualDate{std::chrono::year(2024), std::chrono::July,
                                                 std::chrono::day(26)};

std::tm midnight_of(const nlohmann::ordered_json& variables) {
  using namespace std::chrono;
  year_month_day date = kUsualDate;
  if (const auto given = variables.find(kDateVariable); given != variables.end()) {
    const std::string text = given->dump();
    std::string shape = text;
    std::ranges::replace_if(
        shape, [](char letter) { return letter >= '0' && letter <= '9'; }, '0');
    const auto number_at = [&](std::size_t at) {
      return shape == R"("0000-00-00")" ? std::stoi(text.substr(at)) : 0;
    };
    date = year(number_at(1)) / number_at(6) / number_at(9);
    if (!date.ok()) jinja::fail(R"("{}" is not a date; write it as "2025-06-30")", kDateVariable);
  }
  return {.tm_mday = static_cast<int>(unsigned{date.day()}),
          .tm_mon = static_cast<int>(unsigned{date.month()}) - 1,
          .tm_year = int{date.year()} - 1900,
          .tm_wday = static_cast<int>(weekday(date).c_encoding()),
          .tm_yday = static_cast<int>((sys_days(date) - sys_days(date.year() / January / 1)).count())};
}

// Makes a template's values from a conversation's JSON, and lists the strings in them.
class ValueMaker {
  using Json = nlohmann::ordered_json;
  using Part = Source::Part;

 public:
  ValueMaker(const MessageForm& form, std::int32_t shielded, std::vector<Source>& sources)
      : form_(form), shielded_(shielded), sources_(sources) {}

  jinja::Value messages(const Json& list) {
    jinja::Items items;
    items.reserve(list.size());
    for (const Json& each : list) {
      turn_ = static_cast<std::int32_t>(items.size());
      items.push_back(message(each));
    }
    turn_ = jinja::kNone;
    return items;
  }

  jinja::Value variable(std::string_view name, const Json& value) {
    if (value.is_array() && name == "tools") return list(value, [&](const Json& each) { return tool(each); });
    if (value.is_array() && name == "documents")
      return list(value, [&](const Json& each) { return document(each); });
    return plain(value, std::nullopt);
  }

  // Of the sources.
  const std::vector<std::string_view>& texts() const { return texts_; }

  // Far above what published templates take, some of which look at all later messages for each.
  jinja::Limits limits() const { return {.steps = (1 << 22) + 64 * size_, .bytes = (32 << 20) + 64 * size_}; }

 private:
  static constexpr Index kSizeOfValue = 64;

  jinja::String text(std::string_view bytes, std::optional<Part> part) {
    size_ += std::ssize(bytes);
    if (!part) return jinja::String(bytes, {.turn = turn_});
    sources_.push_back({*part, turn_});
    texts_.push_back(bytes);
    return jinja::String(bytes, {static_cast<std::int32_t>(sources_.size()) - 1, turn_});
  }

  template <class Make>
  static jinja::Value list(const Json& array, Make make) {
    jinja::Items items;
    items.reserve(array.size());
    for (const Json& each : array) items.push_back(make(each));
    return items;
  }

  template <class Make>
  jinja::Value dict(const Json& object, Make make, std::optional<Part> of_keys = {}) {
    jinja::Entries entries;
    entries.reserve(object.size());
    for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
      jinja::String name = text(key, of_keys);
      entries.emplace_back(std::move(name), make(key, value));
    }
    return entries;
  }

  jinja::Value plain(const Json& value, std::optional<Part> part) {
    size_ += kSizeOfValue;
    if (value.is_string()) return text(value.get_ref<const std::string&>(), part);
    if (value.is_array()) return list(value, [&](const Json& each) { return plain(each, part); });
    if (value.is_object()) {
      return dict(
          value, [&](std::string_view, const Json& each) { return plain(each, part); },
          part == Part::call ? part : std::nullopt);
    }
    if (value.is_boolean()) return value.get<bool>();
    if (value.is_number_float()) return value.get<double>();
    if (value.is_number_unsigned() &&
        value.get<std::uint64_t>() > std::uint64_t{std::numeric_limits<Index>::max()})
      jinja::fail("the number {} is too large; put it in quotes", value.get<std::uint64_t>());
    return value.is_null() ? jinja::Value(nullptr) : value.get<Index>();
  }

  jinja::Value tool(const Json& value, bool is_named = true) {
    if (!value.is_object()) return plain(value, is_named ? Part::tool : Part::label);
    return dict(value, [&](std::string_view key, const Json& each) {
      if (each.is_object()) return tool(each, is_named && key == "function");
      return plain(each, is_named && key == "name" ? Part::tool
                         : key == "description"    ? Part::description
                                                   : Part::label);
    });
  }

  jinja::Value document(const Json& value) {
    if (!value.is_object()) return plain(value, Part::document);
    const auto size_of = [](const Json& each) {
      return each.is_string() ? each.get_ref<const std::string&>().size() : 0;
    };
    const auto longest = std::max_element(
        value.begin(), value.end(), [&](const Json& a, const Json& b) { return size_of(a) < size_of(b); });
    return dict(value, [&](std::string_view, const Json& each) {
      return plain(each, &each == &*longest ? Part::document : Part::description);
    });
  }

  jinja::Value call(const Json& value) {
    if (!value.is_object()) return plain(value, Part::call);
    return dict(value, [&](std::string_view key, const Json& each) -> jinja::Value {
      if (key == "function") return call(each);
      jinja::Value made = plain(each, key == "name" || key == "arguments" ? Part::call : Part::label);
      if (key == "arguments" && form_.wants_arguments_as_text && !each.is_string())
        return jinja::to_json(made);
      return made;
    });
  }

  // The reasoning in a reply that begins with <think> is a source of its own.
  jinja::String reply(std::string_view reasoning, std::string_view content) {
    constexpr std::string_view kBegin = "<think>";
    constexpr std::string_view kEnd = "</think>";
    jinja::String result;
    const auto add = [&](std::string_view bytes, Part part) { result.append(text(bytes, part)); };
    if (!reasoning.empty()) {
      add("<think>\n", Part::label);
      add(reasoning, Part::reasoning);
      add("\n</think>\n\n", Part::label);
    } else if (jinja::strip(content, jinja::Ends::left).starts_with(kBegin)) {
      const std::size_t begin = content.find(kBegin) + kBegin.size();
      if (const std::size_t end = content.find(kEnd); end != jinja::kNowhere) {
        add(content.substr(0, begin), Part::label);
        add(content.substr(begin, end - begin), Part::reasoning);
        add(kEnd, Part::label);
        content.remove_prefix(end + kEnd.size());
      }
    }
    add(content, Part::content);
    if (turn_ != shielded_) return result;
    return jinja::replace(result, kEnd, jinja::String(kShield + std::string(kEnd.substr(1))), -1);
  }

  jinja::Value message(const Json& value) {
    static const jinja::String kRole("role");
    static const jinja::String kContent("content");
    std::string_view role = value.at("role").get_ref<const std::string&>();
    if (role == "developer" && !form_.knows_developer) role = "system";
    const std::string_view content = value.at("content").get_ref<const std::string&>();
    const auto given = value.find("reasoning_content");
    const bool has_reasoning = role == "assistant" && given != value.end() && given->is_string();
    const std::string_view reasoning =
        has_reasoning ? given->get_ref<const std::string&>() : std::string_view();
    const bool is_inline = form_.reasoning_keys.empty();
    jinja::String said =
        role == "assistant" ? reply(is_inline ? reasoning : "", content) : text(content, Part::content);
    const bool is_null = said.empty() && form_.wants_null_beside_calls && value.contains("tool_calls");

    size_ += 3 * kSizeOfValue;
    jinja::Entries entries;
    entries.reserve(value.size());
    entries.emplace_back(jinja::Value::borrow(kRole), text(role, std::nullopt));
    entries.emplace_back(jinja::Value::borrow(kContent), is_null ? jinja::Value(nullptr) : std::move(said));
    for (const auto& [key, each] : value.get_ref<const Json::object_t&>()) {
      if (key == "role" || key == "content" || each.is_null()) continue;
      if (has_reasoning && &each == &*given) continue;
      const bool is_label = key == "tool_call_id" || (key == "name" && role == "tool");
      entries.emplace_back(jinja::String(key), key == "tool_calls" && each.is_array()
                                                   ? list(each, [&](const Json& one) { return call(one); })
                                                   : plain(each, is_label ? Part::label : Part::extra));
    }
    if (has_reasoning && !is_inline) {
      const jinja::Value thought = text(reasoning, Part::reasoning);
      for (const std::string_view key : form_.reasoning_keys)
        jinja::set_entry(entries, jinja::String(key), thought);
    }
    return entries;
  }

  const MessageForm& form_;
  std::int32_t shielded_;
  std::vector<Source>& sources_;
  std::vector<std::string_view> texts_;
  std::int32_t turn_ = jinja::kNone;
  Index size_ = 0;
};

Index count_visible(std::string_view text) {
  Index count = 0;
  for (std::size_t at = 0; at < text.size();) count += jinja::is_space(jinja::take_code(text, at)) ? 0 : 1;
  return count;
}

// How much of `text` is markers that the template knows, and may have acted on.
Index count_in_markers(std::string_view text, const jinja::Template& chat_template) {
  constexpr std::size_t kLongestMarker = 32;
  Index count = 0;
  for (const std::string& quoted : chat_template.strings()) {
    if (quoted.size() < 3 || quoted.size() > kLongestMarker || quoted.find_first_of("</[") != 0) continue;
    for (std::size_t at = 0; (at = jinja::find_in(text, quoted, at)) != jinja::kNowhere; at += quoted.size())
      count += count_visible(quoted);
  }
  return count;
}

std::vector<Source> sources_left_out(const Transcript& transcript, const std::vector<std::string_view>& texts,
                                     const jinja::Template& chat_template) {
  const auto kept_of_each = [&](auto measure) {
    std::vector<Index> kept(transcript.sources.size());
    for (const Transcript::Run& run : transcript.runs) {
      if (run.source != jinja::kNone) kept[run.source] += measure(transcript.text_of(run));
    }
    return kept;
  };
  const std::vector<Index> bytes = kept_of_each([](std::string_view text) { return std::ssize(text); });
  std::vector<Index> visible;  // rarely needed
  std::vector<Source> left_out;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    const Source& source = transcript.sources[at];
    if (source.part == Source::Part::label || bytes[at] >= std::ssize(jinja::strip(texts[at]))) continue;
    if (visible.empty()) visible = kept_of_each(count_visible);
    if (visible[at] + count_in_markers(texts[at], chat_template) < count_visible(texts[at]))
      left_out.push_back(source);
  }
  return left_out;
}

}  // namespace

Transcript transcribe(const jinja::Template& chat_template, const MessageForm& form,
                      const jinja::Entries& tokens, const Conversation& conversation, Transcription how) {
  Transcript transcript;
  ValueMaker maker(form, how.shielded, transcript.sources);
  jinja::Entries variables = tokens;
  variables.emplace_back(jinja::String("tools"), nullptr);
  variables.emplace_back(jinja::String("documents"), nullptr);
  for (const auto& item : conversation.variables.items())
    variables.emplace_back(jinja::String(item.key()), maker.variable(item.key(), item.value()));
  variables.emplace_back(jinja::String("messages"), maker.messages(conversation.messages));
  variables.emplace_back(jinja::String("add_generation_prompt"), how.open_reply);
  const std::tm now = midnight_of(conversation.variables);

  jinja::String written;
  try {
    written = chat_template.render(variables, now, maker.limits());
  } catch (const jinja::Objection& objection) {
    jinja::fail("the chat template objects: {}", objection.what());
  } catch (const InputError& error) {
    jinja::fail("the chat template fails at {}; {}", error.what(), kAnotherTemplate);
  }
  transcript.text = written.view();
  if (how.shielded != jinja::kNone) std::ranges::replace(transcript.text, kShield, '<');
  written.for_each_run([&](std::string_view bytes, jinja::Origin origin) {
    const std::size_t begin = bytes.data() - written.view().data();
    transcript.runs.push_back({begin, begin + bytes.size(), origin.source, origin.turn});
  });
  transcript.left_out = sources_left_out(transcript, maker.texts(), chat_template);
  return transcript;
}

const std::string& role_of(const Conversation& conversation, std::size_t message) {
  return conversation.messages[message].at("role").get_ref<const std::string&>();
}

}  // namespace lockstep::text
