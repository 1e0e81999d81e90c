#include "text/jinja/printing.hpp"

#include <unicode/uchar.h>
#include <unicode/utf16.h>

#include <cmath>
#include <span>

namespace lockstep::text::jinja {
namespace {

std::string number_text(const Value& number) {
  if (!number.is_float()) return std::to_string(number.whole());
  if (std::isnan(number.real())) return "nan";
  const std::string text = fmt::format("{}", number.real());
  return text.find_first_of(".ei") == kNowhere ? text + ".0" : text;
}

// `escape` gives a character's replacement, or nothing. It does not see printable ASCII but \ and the quote.
template <class Escape>
void write_quoted(const String& text, char quote, Escape escape, String& out) {
  out.append({&quote, 1});
  text.for_each_run([&](std::string_view bytes, Origin origin) {
    Budget::scan(4 * bytes.size());
    std::size_t done = 0;
    for (std::size_t at = 0; at < bytes.size();) {
      const std::size_t begin = at;
      const std::int32_t code = take_code(bytes, at);
      const bool is_quoting = code == quote || code == '\\';
      if (code < 0 || (code >= ' ' && code < 0x7f && !is_quoting)) continue;
      const std::string escaped = is_quoting ? std::string{'\\', static_cast<char>(code)} : escape(code);
      if (escaped.empty()) continue;
      Budget::spend(2);
      out.append(bytes.substr(done, begin - done), origin);
      out.append(escaped, origin);
      done = at;
    }
    out.append(bytes.substr(done), origin);
  });
  out.append({&quote, 1});
}

std::string python_escape(std::int32_t code) {
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code == '\t') return "\\t";
  if ((U_GET_GC_MASK(code) & (U_GC_C_MASK | U_GC_Z_MASK)) == 0) return "";
  if (code < 0x100) return fmt::format("\\x{:02x}", code);
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string json_escape(std::int32_t code, bool ensure_ascii) {
  if (code >= '\b' && code <= '\r' && code != '\v') return {'\\', "btnvfr"[code - '\b']};
  if (code >= ' ' && !ensure_ascii) return "";
  if (code < 0x10000) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", unsigned{U16_LEAD(code)}, unsigned{U16_TRAIL(code)});
}

void write_repr(const Value& value, String& out) {
  Budget::spend(2);
  const Sequence* sequence = value.if_sequence();
  if (const String* text = value.if_string()) {
    const bool is_doubly_quoted = text->view().find('\'') != kNowhere && text->view().find('"') == kNowhere;
    if (text->is_markup) out.append("Markup(");
    write_quoted(*text, is_doubly_quoted ? '"' : '\'', python_escape, out);
    if (text->is_markup) out.append(")");
  } else if (value.is_undefined() || value.is_none()) {
    out.append(value.is_none() ? "None" : "Undefined");
  } else if (value.is_bool()) {
    out.append(value.is_true() ? "True" : "False");
  } else if (value.is_number()) {
    out.append(number_text(value));
  } else if (sequence && sequence->kind <= SequenceKind::tuple) {
    const bool is_list = sequence->kind == SequenceKind::list;
    out.append(is_list ? "[" : "(");
    for (const Value& item : sequence->items) {
      if (&item != sequence->items.data()) out.append(", ");
      write_repr(item, out);
    }
    if (!is_list && sequence->items.size() == 1) out.append(",");
    out.append(is_list ? "]" : ")");
  } else if (const Dict* dict = value.if_dict()) {
    out.append("{");
    for (const auto& entry : dict->entries) {
      if (&entry != dict->entries.data()) out.append(", ");
      write_repr(entry.first, out);
      out.append(": ");
      write_repr(entry.second, out);
    }
    out.append("}");
  } else {
    fail("printing {} is not supported", value.description());
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, String& out) : style_(style), out_(out) {}

  void write(const Value& value) {
    Budget::spend(2);
    const Sequence* sequence = value.if_sequence();
    if (const String* text = value.if_string()) {
      write_quoted(
          *text, '"', [&](std::int32_t code) { return json_escape(code, style_.ensure_ascii); }, out_);
    } else if (sequence && sequence->kind <= SequenceKind::tuple) {
      write_all("[]", sequence->items, [&](const Value& item) { write(item); });
    } else if (const Dict* dict = value.if_dict()) {
      write_dict(dict->entries);
    } else {
      out_.append(scalar(value));
    }
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (value.is_bool()) return value.is_true() ? "true" : "false";
    if (!value.is_number()) fail("{} cannot be written as JSON", value.description());
    if (std::isnan(value.real())) return "NaN";
    if (std::isinf(value.real())) return value.real() < 0 ? "-Infinity" : "Infinity";
    return number_text(value);
  }

  void write_dict(const Entries& entries) {
    Entries sorted;
    if (style_.sort_keys) {
      sorted = entries;
      std::stable_sort(sorted.begin(), sorted.end(),
                       [](auto& a, auto& b) { return is_less(a.first, b.first); });
    }
    write_all("{}", style_.sort_keys ? sorted : entries, [&](const auto& entry) {
      write(entry.first.if_string() ? entry.first : string_value(scalar(entry.first)));
      out_.append(style_.key_separator);
      write(entry.second);
    });
  }

  template <class List, class Write>
  void write_all(std::string_view brackets, const List& list, Write write_one) {
    out_.append(brackets.substr(0, 1));
    ++depth_;
    for (const auto& each : list) {
      if (&each != list.data()) out_.append(style_.item_separator);
      begin_line();
      write_one(each);
    }
    --depth_;
    if (!list.empty()) begin_line();
    out_.append(brackets.substr(1));
  }

  void begin_line() {
    if (!style_.indent) return;
    Budget::spend(depth_);
    out_.append("\n");
    for (int level = 0; level < depth_; ++level) out_.append(*style_.indent);
  }

  const JsonStyle& style_;
  String& out_;
  int depth_ = 0;
};

}  // namespace

Value to_text(Value value) {
  if (value.if_string()) return value;
  String text;
  if (!value.is_undefined()) write_repr(value, text);
  return text;
}

String to_json(const Value& value, const JsonStyle& style) {
  String text;
  JsonWriter(style, text).write(value);
  return text;
}

String format_with_percent(const String& format, const Value& values) {
  if (format.is_markup) fail("formatting a `safe` string is not supported");
  const Sequence* tuple = values.if_sequence();
  const bool is_tuple = tuple && tuple->kind == SequenceKind::tuple;
  std::span<const Value> rest = is_tuple ? std::span<const Value>(tuple->items) : std::span(&values, 1);
  String result;
  std::size_t done = 0;
  for (std::size_t at = 0; (at = find_in(format.view(), "%", done)) != kNowhere; done = at + 2) {
    const std::string_view letter = format.view().substr(at + 1, 1);
    result.append(format, done, letter == "%" ? at + 1 : at);
    if (letter == "%") continue;
    if (rest.empty()) fail("a format has too few values");
    if (letter == "s") {
      result.append(to_text(rest.front()).string());
    } else if (letter == "r") {
      write_repr(rest.front(), result);
    } else if (letter == "d") {
      result.append(std::to_string(rest.front().whole()));
    } else {
      fail("the format `%{}` is not supported", letter);
    }
    rest = rest.subspan(1);
  }
  if (!rest.empty()) fail("a format has too many values");
  result.append(format, done);
  return result;
}

}  // namespace lockstep::text::jinja
