#include "input/entries.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.hpp"
#include "input/text.hpp"
#include "input/values.hpp"
#include "text/encoding.hpp"

namespace lockstep::input {
namespace {

struct Quotes {
  std::string_view open;
  std::string_view close;
};

constexpr std::array<Quotes, 8> kQuotes = {
    {{"\"", "\""}, {"'", "'"}, {"“", "”"}, {"‘", "’"}, {"„", "“"}, {"„", "”"}, {"”", "”"}, {"«", "»"}}};

// What transformers and Megatron call some keys whose names here are far from theirs.
constexpr std::array<std::pair<std::string_view, std::string_view>, 16> kOtherNames = {{
    {"num_experts", "model.experts"},
    {"num_local_experts", "model.experts"},
    {"num_experts_per_tok", "model.experts_per_token"},
    {"top_k", "model.experts_per_token"},
    {"topk", "model.experts_per_token"},
    {"moe_intermediate_size", "model.expert_hidden"},
    {"norm_topk_prob", "model.router_normalises"},
    {"router_aux_loss_coef", "train.balance_loss"},
    {"aux_loss", "train.balance_loss"},
    {"expert_model_parallel_size", "parallel.expert"},
    {"linear_num_key_heads", "model.delta_key_heads"},
    {"linear_num_value_heads", "model.delta_value_heads"},
    {"linear_key_head_dim", "model.delta_key_size"},
    {"linear_value_head_dim", "model.delta_value_size"},
    {"capacity_factor", ""},
    {"shared_experts", ""},
}};

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

bool is_blank_or_comment(std::string_view text) {
  text = trim(text);
  return text.empty() || text.front() == '#' || text.front() == ';';
}

// `text` begins with a quote. Inside, a closing quote that is doubled stands for itself; \ is not special.
std::string quoted_value(std::string_view text) {
  for (const auto& [open, close] : kQuotes) {
    if (!text.starts_with(open)) continue;
    std::string value;
    std::string_view rest = text.substr(open.size());
    for (std::size_t end = rest.find(close); end != kNone; end = rest.find(close)) {
      value += rest.substr(0, end);
      rest.remove_prefix(end + close.size());
      if (is_blank_or_comment(rest)) return value;
      if (!rest.starts_with(close)) throw BadValue("goes on after its closing quote; quote the whole value");
      value += close;
      rest.remove_prefix(close.size());
    }
  }
  throw BadValue("lacks its closing quote; add it");
}

// A # or ; starts a comment, except between digits (90;10;0 is not 90) and within a word of a path.
std::string bare_value(std::string_view text, bool is_path) {
  for (std::size_t at = text.find_first_of("#;"); at != kNone; at = text.find_first_of("#;", at + 1)) {
    const std::string_view before = text.substr(0, at);
    const std::string_view after = text.substr(at + 1);
    if (before.empty() || ends_with_blank(before)) return std::string(trim(before));
    if (!is_path && !(is_digit(before.back()) && !after.empty() && is_digit(after.front()))) {
      return std::string(before);
    }
    if (after.empty() || starts_with_blank(after)) {
      throw BadValue(fmt::format(
          "is ambiguous: the {} may belong to the path or start a comment; put the path in quotes",
          text[at]));
    }
  }
  return std::string(text);
}

std::string value_of(std::string_view text, const Key& key) {
  const bool quoted =
      std::ranges::any_of(kQuotes, [&](const Quotes& each) { return text.starts_with(each.open); });
  return quoted ? quoted_value(text) : bare_value(text, key.field.is_path);
}

const Key& known_key(std::string_view name, const std::string& place, const std::vector<Key>& keys) {
  if (const Key* key = find_key(name, keys)) return *key;
  throw InputError(fmt::format("{}: {} is not a key; {}", place, excerpt(name), suggest_key(name, keys)));
}

// `line` begins with [.
std::string section_of(std::string_view line, const std::string& place, const std::vector<Key>& keys) {
  const std::size_t end = line.find(']');
  if (end == kNone || !is_blank_or_comment(line.substr(end + 1))) {
    throw InputError(fmt::format("{}: `{}` is not a section header; write [name] on a line of its own", place,
                                 excerpt(line)));
  }
  std::string name = folded(trim(line.substr(1, end - 1)));
  Words sections;
  for (const Key& key : keys) {
    if (key.section() == name) return name;
    if (sections.empty() || sections.back() != key.section()) sections.push_back(key.section());
  }
  const std::optional<std::string_view> meant = nearest(name, sections);
  throw InputError(fmt::format("{}: [{}] is not a section; {}", place, excerpt(name),
                               meant ? fmt::format("did you mean [{}]?", *meant)
                                     : fmt::format("use one of {}", fmt::join(sections, ", "))));
}

Entry entry_of(std::string_view line, const std::string& section, std::string place,
               const std::vector<Key>& keys) {
  const std::size_t sign = line.find_first_of("=:#;");
  if (sign == kNone || sign == 0 || is_blank_or_comment(line.substr(sign))) {
    throw InputError(fmt::format("{}: `{}` is not a setting; write `key = value`, or start a comment with #",
                                 place, excerpt(line)));
  }
  std::string name = folded(trim(line.substr(0, sign)));
  if (!section.empty() && name.find('.') == kNone) name = section + "." + name;
  const Key& key = known_key(name, place, keys);
  const std::string_view rest = trim(line.substr(sign + 1));
  try {
    return {&key, value_of(rest, key), std::move(place)};
  } catch (const BadValue& problem) {
    throw InputError(fmt::format("{}: {} = {} {}", place, key.name, excerpt(rest), problem.what()));
  }
}

}  // namespace

std::vector<Entry> read_entries(std::string_view bytes, const std::string& file_name,
                                const std::vector<Key>& keys) {
  const std::string text = text::to_text(bytes, file_name);
  if (text.find('\0') != kNone) {
    throw InputError(fmt::format("{} is not text; give a parameter file, saved as UTF-8", file_name));
  }
  std::vector<Entry> entries;
  std::string section;
  for (std::size_t at = 0, number = 1; at < text.size(); ++number) {
    const std::string_view written = std::string_view(text).substr(at, text.find('\n', at) - at);
    at += written.size() + 1;
    const std::string_view line = trim(written);
    if (is_blank_or_comment(line)) continue;
    const std::string place = fmt::format("{}:{}", file_name, number);
    if (line.starts_with('[')) {
      section = section_of(line, place, keys);
    } else {
      entries.push_back(entry_of(line, section, place, keys));
    }
  }
  return entries;
}

std::vector<Entry> read_overrides(const std::vector<std::string>& words, const std::vector<Key>& keys) {
  const std::string place = "command line";
  std::vector<Entry> entries;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (!word->starts_with("--") || word->size() == 2) {
      throw InputError(
          fmt::format("{}: `{}` is not a setting; write --section.key=value", place, excerpt(*word)));
    }
    const std::size_t sign = word->find('=');
    const Key& key = known_key(folded(word->substr(0, sign).substr(2)), place, keys);
    if (sign != kNone) {
      entries.push_back({&key, word->substr(sign + 1), place});
    } else if (++word != words.end() && !word->starts_with("--")) {
      entries.push_back({&key, *word, place});
    } else {
      throw InputError(fmt::format("{0}: {1} has no value; write --{1}=VALUE", place, key.name));
    }
  }
  return entries;
}

std::string quote_if_needed(std::string_view value) {
  const auto is_plain = [](char letter) {
    return letter > ' ' && letter <= '~' && std::string_view("#;\"'").find(letter) == kNone;
  };
  if (std::ranges::all_of(value, is_plain)) return std::string(value);
  std::string quoted = "\"";
  for (const char letter : value) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

const Key* find_key(std::string_view name, const std::vector<Key>& keys) {
  const auto found = std::ranges::find(keys, name, &Key::name);
  return found == keys.end() ? nullptr : &*found;
}

std::string suggest_key(std::string_view name, const std::vector<Key>& keys) {
  const std::size_t dot = name.rfind('.');
  const std::string_view section = dot == kNone ? "" : name.substr(0, dot);
  const std::string_view short_name = dot == kNone ? name : name.substr(dot + 1);
  Words here;
  Words anywhere;
  for (const Key& key : keys) {
    anywhere.push_back(key.short_name());
    if (key.section() == section) here.push_back(key.short_name());
  }
  const auto list_section = [&] { return fmt::format("[{}] has {}", section, fmt::join(here, ", ")); };
  if (const auto other =
          std::ranges::find(kOtherNames, short_name, [](const auto& each) { return each.first; });
      other != kOtherNames.end()) {
    return other->second.empty() ? "remove it: every expert is routed, and none drops a token"
                                 : fmt::format("did you mean {}?", other->second);
  }
  // The right name in the wrong section is likelier than a misspelling, but not than a name cut short or a
  // plural.
  std::optional<std::string_view> meant = nearest(short_name, anywhere);
  const std::optional<std::string_view> near = here.empty() ? std::nullopt : nearest(short_name, here);
  if (near && (meant != short_name || near->starts_with(short_name) || short_name.starts_with(*near)))
    meant = near;
  if (section.starts_with("phase") && !here.empty())  // moving a key out of a phase would change the first
    return near ? fmt::format("did you mean {}.{}?", section, *near) : list_section();
  const auto shares_first_word = [&](std::string_view other) {
    return other.substr(0, other.find('_')) == short_name.substr(0, short_name.find('_'));
  };
  if (!near && meant != short_name && std::ranges::count_if(here, shares_first_word) == 1)
    meant = *std::ranges::find_if(here, shares_first_word);
  if (meant) return fmt::format("did you mean {}?", std::ranges::find(keys, *meant, &Key::short_name)->name);
  if (here.empty()) return "`lockstep train --help` lists the keys";
  return list_section();
}

}  // namespace lockstep::input
