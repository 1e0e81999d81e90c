#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Text as editors save it and people type it.
namespace lockstep::input {

// What a search that finds nothing returns.
constexpr std::size_t kNone = std::string_view::npos;

// Whether this is valid UTF-8 without control characters, tabs aside.
bool is_printable(std::string_view text);

// Blanks are spaces, tabs, and Unicode's no-break, thin and invisible spaces.
std::string_view trim(std::string_view text);
bool starts_with_blank(std::string_view text);
bool ends_with_blank(std::string_view text);

// Cuts at each run of blanks and `separators`.
std::vector<std::string_view> split_words(std::string_view text, std::string_view separators = "");

// The form in which names are compared: lower case, with _ for -.
std::string folded(std::string_view name);

// Fit for a message: short, and without bytes that a terminal would act on.
std::string excerpt(std::string_view text);

// The fewest bytes to insert, delete or replace.
std::size_t edit_distance(std::string_view from, std::string_view to);

// The candidate that `word` most likely misspells, if any is close.
std::optional<std::string_view> nearest(std::string_view word,
                                        const std::vector<std::string_view>& candidates);

}  // namespace lockstep::input
