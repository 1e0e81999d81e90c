#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.hpp"

namespace lockstep::text::jinja {

using Expression = std::function<Value(const Map& variables)>;

// Reads the inside of one {{ }} or {% %}.
class Tag {
 public:
  Tag() = default;
  // Takes the words from the start of `source`, up to and including the closing `}}` or `%}`.
  Tag(std::string_view& source, std::string_view closing);

  // The - or + before the closing, or 0.
  char spacing() const { return spacing_; }

  bool has(std::string_view word) const;
  bool take(std::string_view word);
  std::string name();
  void expect(std::string_view word);
  Expression expression();
  // Throws unless all has been read.
  void finish() const;

 private:
  const std::string& peek(std::size_t ahead = 0) const;
  std::vector<Expression> items(std::string_view closing);

  // From the loosest binding to the tightest.
  Expression logic(bool is_or);
  Expression negation();
  Expression comparison();
  Expression arithmetic(std::size_t level);
  Expression filtered();
  Expression postfix();
  Expression subscript(const Expression& object);
  Expression primary();

  std::vector<std::string> words_;  // a string is its value after a "
  std::size_t next_ = 0;
  char spacing_ = 0;
};

}  // namespace lockstep::text::jinja
