#pragma once

#include <string>
#include <string_view>
#include <vector>

// What becomes of each of Megatron-DeepSpeed's flags and DeepSpeed's JSON keys. The two tables drive the
// parsers, the translation, --help and the manual.
namespace lockstep::megatron {

struct Treatment {
  enum class Kind { honoured, idle, refused };
  Kind kind;
  std::string_view key;    // the parameter that it sets, unless a rule in rules.hpp reads it
  std::string_view words;  // see sets() and refused()
  std::string_view text;
};

// The key takes the option's value, or else `words`: a constant, or pairs such as "layernorm=layer
// rmsnorm=rms".
constexpr Treatment sets(std::string_view key, std::string_view words = "", std::string_view remark = "") {
  return {Treatment::Kind::honoured, key, words, remark};
}
// Honoured by a rule, as `meaning` says.
constexpr Treatment means(std::string_view meaning) { return {Treatment::Kind::honoured, "", "", meaning}; }
// Continues "has no effect here: ...".
constexpr Treatment idle(std::string_view reason) { return {Treatment::Kind::idle, "", "", reason}; }
// Continues "is not supported: ...". The `harmless` values ask for nothing, and pass.
constexpr Treatment refused(std::string_view reason_and_remedy, std::string_view harmless = "") {
  return {Treatment::Kind::refused, "", harmless, reason_and_remedy};
}

struct Row {
  // Names, each with the form of its value: "--lr X, --data-path PATH..., --fp16, --data-impl mmap|infer".
  // N is a whole number, X any number, BOOL true or false, and any other capitals are text; ... is a list.
  // A * in a name matches anything.
  std::string_view options;
  Treatment treatment;
};

struct Section {
  std::string_view title;
  std::string_view prefix;  // of its rows' names
  std::vector<Row> rows;
};

using Table = std::vector<Section>;

const Table& flag_table();
const Table& json_table();

// One name of a row.
struct Option {
  std::string name;
  std::string_view form;  // of one value; empty for a switch
  bool is_list;
  const Row* row;
};

// In the order of the table, in which the first match counts.
std::vector<Option> options_of(const Table& table);

// Both tables: for a terminal, and in Markdown for the manual.
std::string option_help();
std::string option_reference();

}  // namespace lockstep::megatron
