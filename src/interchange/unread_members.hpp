#pragma once

#include <string>
#include <vector>

#include "interchange/json_file.hpp"
#include "model/family.hpp"

namespace lockstep::interchange {

// Judges the members of a config.json that neither `family` nor transformers reads. Published files are full
// of them, so only a name that is nearly one that counts is an InputError. Each other gets a warning, unless
// it is known to say nothing about the model.
std::vector<std::string> check_unread_members(const JsonObject& config, const model::Family& family);

}  // namespace lockstep::interchange
