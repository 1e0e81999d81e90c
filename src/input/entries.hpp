#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "input/keys.hpp"

// The syntax of the file and of the overrides. Boost.Program_options is not used here: its INI reader keeps
// no line numbers and cuts a path at #, and its command-line parser refuses the empty value that unsets a
// key.
namespace lockstep::input {

// One `key = value` as the user gave it.
struct Entry {
  const Key* key;
  std::string value;     // without its quotes and comment
  std::string place;     // "gpt2.ini:4" or "command line"
  std::string citation;  // if it stands for something else that the user wrote: "--num-layers 12"
};

// Both throw InputError for bad syntax and for names that are not in `keys`.
std::vector<Entry> read_entries(std::string_view bytes, const std::string& file_name,
                                const std::vector<Key>& keys);
std::vector<Entry> read_overrides(const std::vector<std::string>& words, const std::vector<Key>& keys);

// How to write `value` in a file so that read_entries gives it back.
std::string quote_if_needed(std::string_view value);

// Null if there is no such key. `name` is folded.
const Key* find_key(std::string_view name, const std::vector<Key>& keys);

// The remedy for a `name` that find_key does not know: "did you mean model.layers?"
std::string suggest_key(std::string_view name, const std::vector<Key>& keys);

}  // namespace lockstep::input
