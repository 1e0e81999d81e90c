#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::testing {

// The beginning of a line, and the text that takes the rest's place.
using Edits = std::vector<std::pair<std::string, std::string>>;

// The text of jobs/`name` as a user would have edited it. Throws if an edit is outside the marked lines.
std::string edited_job_script(std::string_view name, Edits edits);

// As one word for the shell.
std::string shell_word(std::string_view text);

}  // namespace lockstep::testing
