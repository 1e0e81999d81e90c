#include "text/regex_syntax.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <utility>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

using icu::UnicodeSet;

constexpr std::int32_t kLastCode = 0x10ffff;
constexpr std::int32_t kUnbounded = std::numeric_limits<std::int32_t>::max();
constexpr std::int32_t kMostRepeats = 100000;
constexpr std::size_t kMostRanges = 1 << 18;  // \p{L} has some 700
constexpr std::size_t kMostNeighbours = 1024;
constexpr int kDeepestGroup = 32;

// A part of an expression. As it is made, it matches the empty text.
struct Term {
  std::string for_icu;
  UnicodeSet first;  // what it may look at first
  UnicodeSet last;   // what it may take last
  UnicodeSet matched;
  bool may_be_empty = true;
  bool can_be_skipped = true;  // it matches the empty text wherever that is
  std::optional<std::int32_t> longest_run;
};

struct Repetition {
  std::int32_t least;
  std::int32_t most;
  bool is_counted = false;
};

class RegexParser {
 public:
  explicit RegexParser(std::string_view expression) : expression_(expression), rest_(expression) {}

  RegexSyntax parse() && {
    Term whole = alternatives({});
    if (!rest_.empty()) refuse("an unmatched )");
    syntax_.for_icu = std::move(whole.for_icu);
    syntax_.matched = whole.matched;
    syntax_.may_be_empty = whole.may_be_empty;
    syntax_.longest_run = whole.longest_run;
    return std::move(syntax_);
  }

 private:
  struct Scope {
    int depth = 0;
    bool any_case = false;
    bool is_atomic = false;  // a search does not come back into it
  };

  [[noreturn]] void refuse(std::string_view what) const {
    throw InputError(
        fmt::format("the pattern {} has {}, which is not supported", excerpt(expression_), what));
  }

  void note_peculiarity(std::string_view what) {
    if (syntax_.peculiarity.empty()) syntax_.peculiarity = what;
  }

  bool take(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  std::int32_t take_character() {
    if (rest_.empty()) refuse("an early end");
    std::size_t end = 0;
    const std::int32_t code = take_code(rest_, end);
    if (code < 0) refuse("bytes that are not UTF-8");
    rest_.remove_prefix(end);
    return code;
  }

  std::optional<std::int32_t> take_number(int base, std::size_t most_digits) {
    std::uint32_t number = 0;
    const std::string_view digits = rest_.substr(0, most_digits);
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    if (error != std::errc() || number > kLastCode) return std::nullopt;
    rest_.remove_prefix(end - digits.data());
    return number;
  }

  Scope deeper(Scope scope) const {
    if (++scope.depth > kDeepestGroup) refuse(fmt::format("nesting over {} deep", kDeepestGroup));
    return scope;
  }

  UnicodeSet named_set(std::string_view pattern) const {
    UErrorCode status = U_ZERO_ERROR;
    UnicodeSet set(icu::UnicodeString::fromUTF8(std::string(pattern)), status);
    if (U_FAILURE(status) != 0) refuse(fmt::format("the class {}", excerpt(pattern)));
    return set;
  }

  UnicodeSet word_characters(bool in_class) {
    note_peculiarity(R"(\w or \b)");
    UnicodeSet set = named_set(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}])");
    if (!in_class) set.add(0xb2, 0xb3).add(0xb9).add(0xbc, 0xbe);  // Oniguruma has its own table for Latin-1
    return set;
  }

  UnicodeSet property() {
    const std::size_t end = rest_.find('}');
    if (end == std::string_view::npos || !take("{")) refuse(R"(\p without braces)");
    std::string_view name = rest_.substr(0, end - 1);
    rest_.remove_prefix(end);
    const bool is_negated = name.starts_with('^');
    name.remove_prefix(is_negated ? 1 : 0);
    return named_set(fmt::format("\\{}{{{}}}", is_negated ? 'P' : 'p', name));
  }

  std::int32_t code_point(std::size_t most_digits, std::int32_t largest) {
    const std::optional<std::int32_t> code = take_number(16, most_digits);
    if (!code || *code > largest) refuse("an escape that is no character");
    return *code;
  }

  // After the backslash.
  UnicodeSet escape(bool in_class) {
    const std::int32_t letter = take_character();
    constexpr std::string_view kControls = "a\ae\033f\fn\nr\rt\tv\v";
    const auto negated_if_capital = [&](UnicodeSet set) { return letter < 'a' ? set.complement() : set; };
    std::int32_t code = letter;
    switch (letter) {
      case 's':
      case 'S': return negated_if_capital(named_set(R"(\p{White_Space})"));
      case 'd':
      case 'D': return negated_if_capital(named_set(R"(\p{Nd})"));
      case 'h':
      case 'H': return negated_if_capital(named_set("[0-9A-Fa-f]"));
      case 'w':
      case 'W': return negated_if_capital(word_characters(in_class));
      case 'p':
      case 'P': return negated_if_capital(property());
      case 'u': code = code_point(4, kLastCode); break;
      case 'x':
        if (take("{")) {
          code = code_point(8, kLastCode);
          if (!take("}")) refuse(R"(\x{ without its end)");
        } else {
          code = code_point(2, 0x7f);  // others would be bytes
        }
        break;
      default:
        if (letter >= 128 || kAsciiKinds[letter] == Kind::other || kAsciiKinds[letter] == Kind::space) break;
        const std::size_t at = kControls.find(static_cast<char>(letter));
        if (at == std::string_view::npos) refuse(fmt::format("\\{}", static_cast<char>(letter)));
        code = static_cast<unsigned char>(kControls[at + 1]);
    }
    return {code, code};
  }

  UnicodeSet class_member() {
    if (take("\\")) return escape(/*in_class=*/true);
    const std::int32_t code = take_character();
    return {code, code};
  }

  // After the bracket.
  UnicodeSet bracketed(Scope scope) {
    const bool is_negated = take("^");
    UnicodeSet allowed(0, kLastCode);
    UnicodeSet set;
    for (bool is_first = true; is_first || !take("]"); is_first = false) {
      if (rest_.starts_with("[:")) refuse("a POSIX class");
      if (rest_.starts_with("--") || rest_.starts_with("~~")) note_peculiarity(rest_.substr(0, 2));
      if (take("[")) {
        set.addAll(bracketed(deeper(scope)));
      } else if (take("&&")) {
        allowed.retainAll(std::exchange(set, {}));
      } else if (const UnicodeSet low = class_member(); rest_.starts_with("-]") || !take("-")) {
        set.addAll(low);
      } else {
        const UnicodeSet high = class_member();
        if (low.size() != 1 || high.size() != 1 || low.charAt(0) > high.charAt(0))
          refuse("a malformed range");
        set.add(low.charAt(0), high.charAt(0));
      }
    }
    set.retainAll(allowed);
    if (scope.any_case) set.closeOver(USET_CASE_INSENSITIVE).removeAllStrings();
    return is_negated ? set.complement() : set;
  }

  std::string spelt_out(const UnicodeSet& set) {
    ranges_ += set.getRangeCount() + 1;
    if (ranges_ > kMostRanges) refuse("too many characters and classes");
    if (set.isEmpty() != 0) return R"([^\x{0}-\x{10ffff}])";
    std::string text = "[";
    for (std::int32_t range = 0; range < set.getRangeCount(); ++range)
      text += fmt::format(R"(\x{{{:x}}}-\x{{{:x}}})", set.getRangeStart(range), set.getRangeEnd(range));
    return text + ']';
  }

  Term one_of(const UnicodeSet& set) {
    syntax_.mentioned.addAll(set);
    return {spelt_out(set), set, set, set, /*may_be_empty=*/false, /*can_be_skipped=*/false, 1};
  }

  Term assertion(std::string for_icu, bool looks_back) {
    syntax_.looks_back = syntax_.looks_back || looks_back;
    return {.for_icu = std::move(for_icu), .first = {0, kLastCode}, .can_be_skipped = false};
  }

  Term word_boundary(bool is_wanted) {
    return assertion(
        fmt::format("(?:(?<={0})(?{1}{0})|(?<!{0})(?{2}{0}))", spelt_out(word_characters(/*in_class=*/false)),
                    is_wanted ? '!' : '=', is_wanted ? '=' : '!'),
        /*looks_back=*/true);
  }

  static void make_atomic(Term& term) {
    term.for_icu = "(?>" + term.for_icu + ')';
    term.matched.clear();
    term.can_be_skipped = false;
    term.longest_run.reset();
  }

  Term up_to_parenthesis(Scope scope) {
    Term inner = alternatives(deeper(scope));
    if (!take(")")) refuse("an unmatched (");
    inner.for_icu = "(?:" + inner.for_icu + ')';
    return inner;
  }

  // After the parenthesis.
  Term group(Scope scope) {
    const Scope atomic{scope.depth, scope.any_case, /*is_atomic=*/true};
    for (const std::string_view look : {"?=", "?!", "?<=", "?<!"}) {
      if (take(look))
        return assertion(fmt::format("({}{})", look, up_to_parenthesis(atomic).for_icu), look[1] == '<');
    }
    if (take("?>")) {
      Term inner = up_to_parenthesis(atomic);
      make_atomic(inner);
      return inner;
    }
    if (take("?i:")) {
      scope.any_case = true;
    } else if (take("?-i:")) {
      scope.any_case = false;
    } else if (!take("?:") && (rest_.starts_with('?') || rest_.starts_with('*'))) {
      refuse(fmt::format("the group {}", excerpt('(' + std::string(rest_.substr(0, 2)))));
    }
    return up_to_parenthesis(scope);
  }

  Term atom(Scope scope) {
    if (take("(?i)")) {  // takes in all that follows, other alternatives too
      if (rest_.size() + 4 < expression_.size()) note_peculiarity("(?i)");
      scope.any_case = true;
      Term inner = alternatives(deeper(scope));
      inner.for_icu = "(?:" + inner.for_icu + ')';
      return inner;
    }
    if (take("(")) return group(scope);
    if (take("[")) return one_of(bracketed(scope));
    if (take(".")) return one_of(UnicodeSet('\n', '\n').complement());
    if (rest_.starts_with('^') || rest_.starts_with('$')) note_peculiarity(rest_.substr(0, 1));
    if (take("^")) return assertion(R"((?:\A|(?<=\n)(?!\z)))", /*looks_back=*/true);
    if (take("$")) return assertion(R"((?=\n|\z))", /*looks_back=*/false);
    if (take(R"(\A)")) return assertion(R"((?:\A))", /*looks_back=*/true);
    if (take(R"(\z)")) return assertion(R"((?:\z))", /*looks_back=*/false);
    if (take(R"(\b)")) return word_boundary(true);
    if (take(R"(\B)")) return word_boundary(false);
    if (repetition()) refuse("a repetition of nothing");
    UnicodeSet set = take("\\") ? escape(/*in_class=*/false) : class_member();
    if (scope.any_case && set.size() == 1) set.closeOver(USET_CASE_INSENSITIVE).removeAllStrings();
    return one_of(set);
  }

  std::optional<Repetition> repetition() {
    if (take("?")) return Repetition{0, 1};
    if (take("*")) return Repetition{0, kUnbounded};
    if (take("+")) return Repetition{1, kUnbounded};
    const std::string_view start = rest_;
    if (!take("{")) return std::nullopt;
    const std::optional<std::int32_t> least = take_number(10, 6);
    const std::optional<std::int32_t> most = take(",") ? take_number(10, 6) : least;
    if ((!least && !most) || !take("}")) {  // an ordinary brace
      rest_ = start;
      return std::nullopt;
    }
    const Repetition counted{least.value_or(0), most.value_or(kUnbounded), /*is_counted=*/true};
    if (counted.least > counted.most || most.value_or(counted.least) > kMostRepeats)
      refuse("a malformed count");
    return counted;
  }

  void add_neighbours(const UnicodeSet& before, const UnicodeSet& after) {
    if (before.isEmpty() != 0 || after.isEmpty() != 0 || syntax_.looks_back) return;
    std::vector<RegexSyntax::Neighbours>& all = syntax_.neighbours;
    const auto known = std::ranges::find_if(all, [&](const auto& pair) { return pair.before == before; });
    (known != all.end() ? *known : all.emplace_back(RegexSyntax::Neighbours{before, {}})).after.addAll(after);
    syntax_.looks_back = all.size() > kMostNeighbours;
  }

  void repeat(Term& term, Repetition times, Scope scope) {
    // Oniguruma gives up such a loop earlier than ICU.
    if (times.is_counted && term.may_be_empty) refuse("a count of what may be empty");
    // After a count, + repeats again, and after an exact count so does ?.
    const bool is_lazy = !(times.is_counted && times.least == times.most) && take("?");
    const bool is_possessive = !is_lazy && !times.is_counted && take("+");
    if (times.is_counted && (rest_.starts_with('+') || rest_.starts_with('?')))
      note_peculiarity("+ or ? after a count");
    // ICU runs through a bare class without counting steps, which only coming back makes up for.
    if (!term.for_icu.ends_with(']') || scope.is_atomic || is_possessive)
      term.for_icu = "(?:" + term.for_icu + ')';
    if (times.most == kUnbounded && times.least <= 1) {
      term.for_icu += times.least == 0 ? '*' : '+';
    } else if (times.least == 0 && times.most == 1) {
      term.for_icu += '?';
    } else {
      term.for_icu +=
          fmt::format("{{{},{}}}", times.least, times.most == kUnbounded ? "" : std::to_string(times.most));
    }
    if (is_lazy) term.for_icu += '?';

    if (times.most > 1) add_neighbours(term.last, term.first);
    if (times.least > 1 || times.most == 0) term.matched.clear();
    if (times.least == 0) term.may_be_empty = term.can_be_skipped = true;
    const bool is_run = term.longest_run == 1 && times.least == 1 && !is_lazy;
    term.longest_run = is_run ? std::optional(times.most) : std::nullopt;
    if (is_possessive) make_atomic(term);
  }

  Term sequence(Scope scope) {
    Term whole;
    while (!rest_.empty() && !rest_.starts_with('|') && !rest_.starts_with(')')) {
      Term next = atom(scope);
      for (Scope repeated = scope; const auto times = repetition(); repeated = deeper(repeated))
        repeat(next, *times, scope);
      add_neighbours(whole.last, next.first);
      if (whole.may_be_empty) whole.first.addAll(next.first);
      if (!next.may_be_empty) whole.last.clear();
      whole.last.addAll(next.last);
      if (!next.can_be_skipped) whole.matched.clear();
      if (whole.can_be_skipped) whole.matched.addAll(next.matched);
      whole.may_be_empty = whole.may_be_empty && next.may_be_empty;
      whole.can_be_skipped = whole.can_be_skipped && next.can_be_skipped;
      whole.longest_run = whole.for_icu.empty() ? next.longest_run : std::nullopt;
      whole.for_icu += next.for_icu;
    }
    return whole;
  }

  Term alternatives(Scope scope) {
    Term whole = sequence(scope);
    while (take("|")) {
      const Term next = sequence(scope);
      whole.for_icu += '|' + next.for_icu;
      whole.first.addAll(next.first);
      whole.last.addAll(next.last);
      whole.matched.addAll(next.matched);
      whole.may_be_empty = whole.may_be_empty || next.may_be_empty;
      whole.can_be_skipped = whole.can_be_skipped || next.can_be_skipped;
      whole.longest_run.reset();
    }
    return whole;
  }

  std::string_view expression_;
  std::string_view rest_;
  std::size_t ranges_ = 0;
  RegexSyntax syntax_;
};

}  // namespace

RegexSyntax parse_regex(std::string_view expression) { return RegexParser(expression).parse(); }

}  // namespace lockstep::text
