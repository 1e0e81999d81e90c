#pragma once

#include <string>

namespace lockstep::data {

// Verifies the whole index and every id, and returns lines for a person, with no newline after the last.
// `prefix` may also be the name of one of the files. Throws InputError if the dataset is damaged.
std::string describe_dataset(const std::string& prefix);

}  // namespace lockstep::data
