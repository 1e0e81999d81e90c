#include "text/pattern.hpp"

#include <fmt/core.h>
#include <unicode/regex.h>
#include <unicode/utext.h>

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/regex_syntax.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {

// The first of the last four that applies finds the matches.
struct Pattern::Compiled {
  explicit Compiled(const std::string& source) : expression(source), syntax(parse_regex(source)) {
    syntax.mentioned.freeze();
  }

  void check(UErrorCode status) const {
    if (status == U_REGEX_TIME_OUT || status == U_REGEX_STACK_OVERFLOW) {
      throw InputError(fmt::format(
          "the tokenizer's pattern {} takes too many steps on this text; break it up", excerpt(expression)));
    }
    if (U_FAILURE(status) != 0)
      throw InputError(
          fmt::format("the pattern {} is not supported: {}", excerpt(expression), u_errorName(status)));
  }

  std::string expression;
  RegexSyntax syntax;
  Scanner scanner = nullptr;
  std::string string;
  std::int32_t longest_run = 0;
  std::unique_ptr<icu::RegexPattern> regex;
};

std::string regex_for(std::string_view string) {
  std::string expression;
  for (const char byte : string) {
    if (std::string_view(R"(\.+*?()|[]{}^$)").find(byte) != std::string_view::npos) expression += '\\';
    expression += byte;
  }
  return expression;
}

Pattern Pattern::of_string(const std::string& string) {
  if (string.empty()) return of_regex(string);
  auto compiled = std::make_shared<Compiled>(regex_for(string));
  compiled->string = string;
  return Pattern(std::move(compiled));
}

Pattern Pattern::of_regex(const std::string& expression) {
  auto compiled = std::make_shared<Compiled>(expression);
  compiled->scanner = scanner_for(expression);
  compiled->longest_run = compiled->syntax.longest_run.value_or(0);
  if (compiled->scanner == nullptr && compiled->longest_run == 0) {
    UErrorCode status = U_ZERO_ERROR;
    const auto source = icu::UnicodeString::fromUTF8("(?:" + compiled->syntax.for_icu + ')');
    compiled->regex.reset(icu::RegexPattern::compile(source, 0, status));
    compiled->check(status);
  }
  return Pattern(std::move(compiled));
}

const std::string& Pattern::expression() const { return compiled_->expression; }

std::optional<char> Pattern::only_byte() const {
  if (compiled_->string.size() != 1) return std::nullopt;
  return compiled_->string.front();
}

bool Pattern::may_hold(std::int32_t code) const {
  return compiled_->syntax.may_be_empty || compiled_->syntax.mentioned.contains(code) != 0;
}

bool Pattern::always_holds(std::int32_t code) const {
  return !compiled_->syntax.may_be_empty && compiled_->syntax.matched.contains(code) != 0;
}

bool Pattern::is_class() const { return compiled_->syntax.longest_run == 1; }

bool Pattern::ignores_cut(std::int32_t before, std::int32_t after) const {
  if (!may_hold(before) && !may_hold(after)) return true;
  const RegexSyntax& syntax = compiled_->syntax;
  const auto holds_both = [&](const RegexSyntax::Neighbours& pair) {
    return pair.before.contains(before) != 0 && pair.after.contains(after) != 0;
  };
  return !syntax.may_be_empty && !syntax.looks_back && std::ranges::none_of(syntax.neighbours, holds_both);
}

struct Search::Matcher {
  icu::LocalUTextPointer text;
  std::unique_ptr<icu::RegexMatcher> matcher;
};

Search::Search(const Pattern& pattern) : pattern_(pattern.compiled_.get()), scanner_(pattern_->scanner) {}

Search::Search(Search&& other) noexcept = default;

Search::~Search() = default;

void Search::start(std::string_view text) {
  text_ = text;
  at_ = 0;
  has_matched_ = false;
  if (!pattern_->regex || text.empty()) return;

  constexpr std::int32_t kMostStackBytes = 1 << 28;
  // ICU counts in units of 10,000 steps. The usual patterns take about 10 a byte.
  constexpr std::size_t kSpareUnits = 1000;
  constexpr std::size_t kBytesPerUnit = 10;
  UErrorCode status = U_ZERO_ERROR;
  if (!matcher_) {
    matcher_ = std::make_unique<Matcher>();
    matcher_->matcher.reset(pattern_->regex->matcher(status));
    pattern_->check(status);
    matcher_->matcher->setStackLimit(kMostStackBytes, status);
  }
  matcher_->text.adoptInstead(
      utext_openUTF8(matcher_->text.orphan(), text.data(), std::ssize(text), &status));
  matcher_->matcher->reset(matcher_->text.getAlias());
  matcher_->matcher->setTimeLimit(static_cast<std::int32_t>(kSpareUnits + text.size() / kBytesPerUnit),
                                  status);
  pattern_->check(status);
}

std::optional<Match> Search::find() {
  if (text_.empty()) return std::nullopt;
  if (pattern_->regex) return find_with_icu();
  if (pattern_->string.empty()) return find_run();
  const std::size_t begin = text_.find(pattern_->string, at_);
  if (begin == std::string_view::npos) return std::nullopt;
  at_ = begin + pattern_->string.size();
  return Match{begin, at_};
}

std::optional<Match> Search::find_run() {
  const icu::UnicodeSet& set = pattern_->syntax.mentioned;
  const std::string_view rest = text_.substr(at_);
  const std::size_t begin =
      at_ + set.spanUTF8(rest.data(), static_cast<std::int32_t>(rest.size()), USET_SPAN_NOT_CONTAINED);
  if (begin == text_.size()) return std::nullopt;
  at_ = begin;
  take_code(text_, at_);
  for (std::int32_t count = 1; count < pattern_->longest_run && at_ < text_.size(); ++count) {
    std::size_t end = at_;
    const std::int32_t code = take_code(text_, end);
    if (set.contains(code < 0 ? 0xfffd : code) == 0) break;
    at_ = end;
  }
  return Match{begin, at_};
}

std::optional<Match> Search::find_with_icu() {
  icu::RegexMatcher& matcher = *matcher_->matcher;
  UErrorCode status = U_ZERO_ERROR;
  while (matcher.find(status) != 0) {
    const auto begin = static_cast<std::size_t>(matcher.start64(status));
    const auto end = static_cast<std::size_t>(matcher.end64(status));
    if (has_matched_ && end == at_) continue;  // Oniguruma has no empty match where another has ended
    has_matched_ = true;
    at_ = end;
    return Match{begin, end};
  }
  pattern_->check(status);
  return std::nullopt;
}

}  // namespace lockstep::text
