#pragma once

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/index.hpp"

// From the text of one value to its meaning. Each function throws BadValue rather than guess.
namespace lockstep::input {

// what() continues the sentence "section.key = value ...", and ends with the remedy.
class BadValue : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

double parse_real(std::string_view text);                  // 0.5, 1.5e-4, 1d-4; always finite
Index parse_count(std::string_view text);                  // 200000, 200_000, 2e5
bool parse_flag(std::string_view text);                    // true, yes, on, 1, and their opposites
std::array<double, 3> parse_split(std::string_view text);  // 949,50,1
std::string parse_path(std::string_view text);             // expands ~/

// [D-]HH:MM:SS, or 90s, 30m, 1h30m, 2d; in seconds.
double parse_duration(std::string_view text);
// The shortest spelling that parse_duration reads back exactly.
std::string spell_duration(double seconds);

bool is_number(std::string_view text);

}  // namespace lockstep::input
