#pragma once

#include <unicode/uniset.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::text {

// A regular expression of a tokenizer, and what can be told about its matches in any text.
struct RegexSyntax {
  struct Neighbours {
    icu::UnicodeSet before;
    icu::UnicodeSet after;
  };

  // The same in ICU's syntax, with every class spelt out, since the two libraries name them differently.
  std::string for_icu;
  // The first construct, if any, that means something else to Rust's fancy-regex.
  std::string peculiarity;

  icu::UnicodeSet mentioned;  // every character that a match may hold or look at
  icu::UnicodeSet matched;    // some characters at which a match begins, whatever stands around them
  // Having taken a character of `before`, a search may tell one of `after` from the end of the text.
  std::vector<Neighbours> neighbours;
  bool may_be_empty = false;
  bool looks_back = false;  // or does something else that `neighbours` does not cover
  // If it is only a class, repeated greedily from once to this many times.
  std::optional<std::int32_t> longest_run;
};

// Reads the syntax of Oniguruma, which tokenizer.json uses. Throws InputError, naming what it does not take.
RegexSyntax parse_regex(std::string_view expression);

}  // namespace lockstep::text
