#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "input/fields.hpp"
#include "ops/kernels.hpp"
#include "plan/job.hpp"

// The layout keys that may be `auto`. A job that has chosen spells such a key auto(2), so that its
// checkpoints tell its layout, and the next job still chooses.
namespace lockstep::input {

// Also takes auto(VALUE), and auto, for which it stores the value that `plainest` gives.
Field or_auto(const Field& field, std::function<std::string_view()> plainest);
Field or_auto(const Field& field, std::string_view plainest);
// Refuses auto with the reason, which completes "cannot be chosen, since ...".
Field never_auto(Field field, std::string_view reason);
constexpr std::string_view kChangesBits = "it changes the bits of the result";

bool is_auto(std::string_view value);
// Whether the key is one of those, and `value` leaves it to the job.
bool leaves_choice(std::string_view key, std::string_view value);

// Whether `job` would have other bits if `key` had the value that it has in `other`.
bool changes_rounding(std::string_view key, const Job& job, const Parallel& other, ops::Target target);

}  // namespace lockstep::input
