#pragma once

#include <string>
#include <vector>

namespace lockstep::data {

// The string or the list of strings under `key` in one line of a JSON Lines file. Throws InputError, to which
// the caller adds the place.
std::vector<std::string> strings_of_record(const std::string& line, const std::string& key);

}  // namespace lockstep::data
