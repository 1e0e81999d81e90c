#include "input/values.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <vector>

#include "input/text.hpp"

namespace lockstep::input {
namespace {

constexpr std::string_view kDigits = "0123456789";

bool all_digits(std::string_view text) { return !text.empty() && text.find_first_not_of(kDigits) == kNone; }

// Rewrites a number for std::from_chars: no + in front, no _ between digits, ASCII's minus, e for Fortran's
// d.
std::string plain_number(std::string_view text) {
  constexpr std::string_view kMinus = "\u2212";
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string plain;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at).starts_with(kMinus)) {
      plain += '-';
      at += kMinus.size() - 1;
    } else if (text[at] == 'd' || text[at] == 'D') {
      plain += 'e';
    } else if (text[at] != '_' || at == 0 || !all_digits(text.substr(at - 1, 1)) ||
               !all_digits(text.substr(at + 1, 1))) {
      plain += text[at];
    }
  }
  return plain;
}

template <class Number>
std::optional<Number> to_number(std::string_view text) {
  const std::string plain = plain_number(text);
  const char* const end = plain.data() + plain.size();
  Number number{};
  const auto [stop, error] = std::from_chars(plain.data(), end, number);
  if (error != std::errc{} || stop != end || !std::isfinite(number)) return std::nullopt;
  return number + 0;  // -0 becomes 0
}

void refuse_commas(std::string_view text) {
  if (text.find(',') != kNone && text.find_first_not_of("0123456789,.eE+-") == kNone) {
    throw BadValue(
        "is ambiguous: a comma may mark decimals or thousands; write decimals as 0.5, and thousands as 1000 "
        "or 1_000");
  }
}

constexpr std::string_view kDurationForms = "write [D-]HH:MM:SS, or give a unit, as in 90s, 30m or 12h";

[[noreturn]] void refuse_duration() { throw BadValue(fmt::format("is not a duration; {}", kDurationForms)); }

double parse_clock(std::string_view text) {
  const auto field = [](std::string_view digits) {
    if (!all_digits(digits)) refuse_duration();
    return parse_real(digits);
  };
  double days = 0;
  if (const std::size_t dash = text.find('-'); dash != kNone) {
    days = field(text.substr(0, dash));
    text.remove_prefix(dash + 1);
  }
  const std::size_t first = text.find(':');
  const std::size_t last = text.rfind(':');
  if (first == kNone || (first == last && days > 0)) refuse_duration();
  const double hours = field(text.substr(0, first));
  const double seconds = field(text.substr(last + 1));
  if (first == last) {
    throw BadValue(fmt::format(
        "is ambiguous: LSF reads {0} as hours and minutes, Slurm and PBS as minutes and seconds; write "
        "{0}:00 or 00:{0}",
        excerpt(text)));
  }
  const double minutes = field(text.substr(first + 1, last - first - 1));
  return ((days * 24 + hours) * 60 + minutes) * 60 + seconds;
}

struct TimeUnit {
  double seconds;
  std::array<std::string_view, 5> names;  // the first is the one that we write
};

constexpr std::array<TimeUnit, 4> kTimeUnits = {{{86400, {"d", "day", "days"}},
                                                 {3600, {"h", "hr", "hrs", "hour", "hours"}},
                                                 {60, {"m", "min", "mins", "minute", "minutes"}},
                                                 {1, {"s", "sec", "secs", "second", "seconds"}}}};

// A sum of terms such as 1h30m.
double parse_amounts(std::string_view text) {
  double seconds = 0;
  while (!text.empty()) {
    const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
    text.remove_prefix(digits.size());
    const std::string_view rest = text.substr(0, text.find_first_of(kDigits));
    text.remove_prefix(rest.size());

    const std::optional<double> amount = to_number<double>(digits);
    const std::string name = folded(trim(rest));
    const auto* unit = std::ranges::find_if(
        kTimeUnits, [&](const TimeUnit& each) { return std::ranges::count(each.names, name) > 0; });
    if (!amount || name.empty() || unit == kTimeUnits.end()) refuse_duration();
    seconds += *amount * unit->seconds;
  }
  return seconds;
}

bool names_shell_variable(std::string_view part) {
  const std::string name = folded(part);
  return name.find("${") != kNone || (name.size() > 1 && name[0] == '$' && name[1] >= 'a' && name[1] <= 'z');
}

}  // namespace

double parse_real(std::string_view text) {
  if (const std::optional<double> number = to_number<double>(text)) return *number;
  refuse_commas(text);
  throw BadValue("is not a finite number; write one such as 0.1 or 3e-4");
}

Index parse_count(std::string_view text) {
  if (const std::optional<Index> count = to_number<Index>(text)) return *count;
  refuse_commas(text);
  if (const std::size_t point = text.find('.'); point <= 3 && !text.starts_with('0')) {
    const std::string_view whole = text.substr(0, point);
    const std::string_view rest = text.substr(point + 1);
    if (all_digits(whole) && all_digits(rest) && rest.size() == 3) {
      throw BadValue(fmt::format(
          "is ambiguous: the point may mark decimals or thousands; write {0} or {0}{1}", whole, rest));
    }
  }
  const std::optional<double> number = to_number<double>(text);
  if (!number || *number != std::floor(*number)) {
    throw BadValue("is not a whole number; write one such as 12, 200_000 or 2e5");
  }
  // Past 2^53 a double has lost digits.
  if (std::abs(*number) >= 0x1p53) throw BadValue("is too large; use a smaller number");
  return static_cast<Index>(*number);
}

bool parse_flag(std::string_view text) {
  const std::string word = folded(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  throw BadValue("is not a truth value; use true or false");
}

std::array<double, 3> parse_split(std::string_view text) {
  constexpr std::string_view kRemedy = "give the training, validation and test shares, as in 90,10,0";
  const std::vector<std::string_view> words = split_words(text, ",/[]()");
  std::array<double, 3> shares{};
  const auto commas = static_cast<std::size_t>(std::ranges::count(text, ','));
  // With more or fewer commas than gaps, a share is missing (90,,10) or has a decimal comma (0,9 0,1).
  if (words.size() > shares.size() || (commas > 0 && commas + 1 != words.size())) {
    throw BadValue(fmt::format("is not a list of up to three numbers; {}", kRemedy));
  }
  for (std::size_t part = 0; part < words.size(); ++part) {
    const std::optional<double> share = to_number<double>(words[part]);
    if (!share || *share < 0 || *share > 1e15) {
      throw BadValue(fmt::format("has `{}` where a share should be; {}", excerpt(words[part]), kRemedy));
    }
    shares[part] = *share;
  }
  if (shares[0] == 0) throw BadValue(fmt::format("leaves nothing to train on; {}", kRemedy));
  return shares;
}

std::string parse_path(std::string_view text) {
  constexpr std::size_t kLongestPath = 4095;
  std::string path(text);
  if (path == "~" || path.starts_with("~/")) {
    const char* const home = std::getenv("HOME");
    if (home == nullptr || home[0] != '/')
      throw BadValue("needs HOME, which is not set; write the path in full");
    path.replace(0, 1, home);
  }
  if (path.starts_with('~') || std::ranges::any_of(split_words(path, "/"), names_shell_variable)) {
    throw BadValue(
        "needs a shell to expand it; write the path in full, or give it on the command line, where the shell "
        "does");
  }
  if (!is_printable(path)) throw BadValue("has control characters or is not UTF-8; use a plainer name");
  if (path.size() > kLongestPath) {
    throw BadValue(fmt::format("is longer than {} bytes; use a shorter path", kLongestPath));
  }
  return path;
}

double parse_duration(std::string_view text) {
  if (const std::optional<double> bare = to_number<double>(text)) {
    if (*bare == 0) return 0;
    if (*bare < 0) refuse_duration();
    throw BadValue(fmt::format(
        "is ambiguous: Slurm and LSF read a bare number as minutes, PBS as seconds; {}", kDurationForms));
  }
  const double seconds = text.find(':') != kNone ? parse_clock(text) : parse_amounts(text);
  return std::round(seconds * 1000) / 1000;  // whole milliseconds have a short, exact spelling
}

std::string spell_duration(double seconds) {
  if (seconds == 0) return "0";
  for (const TimeUnit& unit : kTimeUnits) {
    if (std::fmod(seconds, unit.seconds) == 0)
      return fmt::format("{}{}", seconds / unit.seconds, unit.names[0]);
  }
  return fmt::format("{}s", seconds);
}

bool is_number(std::string_view text) { return to_number<double>(text).has_value(); }

}  // namespace lockstep::input
