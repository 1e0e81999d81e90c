#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "input/entries.hpp"

// From what the user wrote to one key's value. Errors are InputError.
namespace lockstep::input {

// The entry that decides `key`, or null. The last override wins, so that a job script can append to a
// command. In a file, a second value is more likely an oversight.
const Entry* deciding_entry(const Key& key, const std::vector<Entry>& in_file,
                            const std::vector<Entry>& overrides);

// Where a key's alternative is given, the key is no longer required. Among them, an override beats the file.
void choose_among(Key& key, const std::vector<Key>& keys, std::vector<Entry>& in_file,
                  const std::vector<Entry>& overrides);

// Fills the key's target from `entry`, or else from its default.
Setting settle(const Key& key, const Entry* entry, const std::string& file_name);

// Fills the key's target, and returns the value's canonical spelling. An error begins with `citation`.
std::string assign(const Key& key, std::string_view text, const std::string& citation);

std::string cite_default(const std::string& file_name, std::string_view name, std::string_view value);

}  // namespace lockstep::input
