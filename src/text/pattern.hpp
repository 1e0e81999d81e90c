#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/pieces.hpp"

namespace lockstep::text {

// A string or a regular expression that a step of a tokenizer looks for. Threads may share one.
class Pattern {
 public:
  // These throw InputError.
  static Pattern of_string(const std::string& string);
  static Pattern of_regex(const std::string& expression);

  // A string is given as regex_for() it.
  const std::string& expression() const;
  // What it matches, if that is a string of one byte.
  std::optional<char> only_byte() const;

  // The rest holds in any text. The characters are valid ones.

  bool may_hold(std::int32_t code) const;
  bool always_holds(std::int32_t code) const;
  // Whether each match is one character, whatever its neighbours.
  bool is_class() const;
  // Whether the halves of a text that is cut between these two have the matches of the whole.
  bool ignores_cut(std::int32_t before, std::int32_t after) const;

 private:
  friend class Search;
  struct Compiled;

  explicit Pattern(std::shared_ptr<const Compiled> compiled) : compiled_(std::move(compiled)) {}

  std::shared_ptr<const Compiled> compiled_;
};

// An expression that matches just `string`.
std::string regex_for(std::string_view string);

struct Match {
  std::size_t begin;
  std::size_t end;
};

// Finds the matches of a pattern from left to right, in one text after another.
class Search {
 public:
  explicit Search(const Pattern& pattern);
  Search(Search&& other) noexcept;
  ~Search();

  void start(std::string_view text);

  // Throws InputError once a regular expression has taken far more steps than the text has bytes.
  std::optional<Match> next() {
    if (scanner_ == nullptr) return find();
    if (at_ == text_.size()) return std::nullopt;
    const std::size_t begin = at_;
    at_ = scanner_(text_, at_);
    return Match{begin, at_};
  }

 private:
  struct Matcher;

  std::optional<Match> find();
  std::optional<Match> find_run();
  std::optional<Match> find_with_icu();

  const Pattern::Compiled* pattern_;
  Scanner scanner_;
  std::unique_ptr<Matcher> matcher_;
  std::string_view text_;
  std::size_t at_ = 0;
  bool has_matched_ = false;
};

}  // namespace lockstep::text
