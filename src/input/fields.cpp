#include "input/fields.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "input/text.hpp"
#include "input/values.hpp"

namespace lockstep::input {
namespace {

// "a, b or c"
std::string alternatives(const Words& words) {
  if (words.size() == 1) return std::string(words.front());
  return fmt::format("{} or {}", fmt::join(words.begin(), words.end() - 1, ", "), words.back());
}

// {} prints the shortest text that reads back as the same double.
template <class Target, class Number>
Field number(Target& target, Number (*parse)(std::string_view), Number least, Number most) {
  const auto bound = static_cast<double>(most);
  const bool many_zeros = std::fmod(bound, 1e9) == 0;
  const std::string range =
      many_zeros ? fmt::format("{} to {:g}", least, bound) : fmt::format("{} to {}", least, most);
  return {range, [=, &target](std::string_view text) {
            const Number value = parse(trim(text));
            if (value < least || value > most) throw BadValue("is out of range; use " + range);
            target = value;
            return fmt::to_string(value);
          }};
}

template <class Number>
Field numbers(std::vector<Number>& target, Number (*parse)(std::string_view), Range length, Number least,
              Number most) {
  const std::string accepts =
      fmt::format("a list, each {} to {}{}", least, most, length.begin == 0 ? ", or none" : "");
  return {
      accepts, [=, &target](std::string_view text) {
        const Words words = folded(trim(text)) == "none" ? Words{} : split_words(text, ",;()[]");
        if (std::ssize(words) < length.begin || std::ssize(words) > length.end)
          throw BadValue(
              fmt::format("has {} numbers; give {} to {}", words.size(), length.begin, length.end));
        target.clear();
        for (const std::string_view word : words) {
          const Number value = target.emplace_back(parse(word));
          if (value < least || value > most)
            throw BadValue(fmt::format("has {}, which is out of range; use {} to {}", value, least, most));
        }
        return target.empty() ? "none" : fmt::format("{}", fmt::join(target, ","));
      }};
}

template <class Target>
Field time_span(Target& target, double least) {
  constexpr double kYear = 365 * 86400;
  const std::string range = fmt::format("{} to {}", spell_duration(least), spell_duration(kYear));
  return {"a duration, " + range, [=, &target](std::string_view text) {
            const double seconds = parse_duration(trim(text));
            if (seconds < least || seconds > kYear) throw BadValue("is out of range; use " + range);
            target = seconds;
            return spell_duration(seconds);
          }};
}

}  // namespace

Field count(Index& target, Index least, Index most) { return number(target, parse_count, least, most); }

Field count(std::optional<Index>& target, Index least, Index most) {
  return number(target, parse_count, least, most);
}

Field real(double& target, double least, double most) { return number(target, parse_real, least, most); }

Field counts(std::vector<Index>& target, Range length, Index least, Index most) {
  return numbers(target, parse_count, length, least, most);
}

Field reals(std::vector<double>& target, Range length, double least, double most) {
  return numbers(target, parse_real, length, least, most);
}

Field flag(bool& target) {
  return {"true or false",
          [&target](std::string_view text) { return fmt::to_string(target = parse_flag(trim(text))); }};
}

Field real(std::optional<double>& target, double least, double most) {
  return number(target, parse_real, least, most);
}

Field duration(double& target) { return time_span(target, 0); }

Field duration(std::optional<double>& target) { return time_span(target, 1); }

Field duration_or_never(std::optional<double>& target) { return time_span(target, 0); }

Field split(std::array<double, 3>& target) {
  return {"up to three numbers", [&target](std::string_view text) {
            target = parse_split(text);
            return fmt::format("{},{},{}", target[0], target[1], target[2]);
          }};
}

Field path(std::string& target) {
  return {"a path", [&target](std::string_view text) { return target = parse_path(text); }, /*is_path=*/true};
}

Field paths(std::vector<std::string>& target) {
  return {"paths, separated by commas, or none",
          [&target](std::string_view text) {
            target.clear();
            while (!text.empty() && folded(trim(text)) != "none") {
              const std::string_view one = text.substr(0, text.find(','));
              if (!trim(one).empty()) target.push_back(parse_path(trim(one)));
              text.remove_prefix(std::min(one.size() + 1, text.size()));
            }
            return target.empty() ? "none" : fmt::format("{}", fmt::join(target, ","));
          },
          /*is_path=*/true};
}

Field key_names(std::vector<std::string>& target) {
  return {"keys, separated by commas", [&target](std::string_view text) {
            target.clear();
            for (const std::string_view name : split_words(text, ",[]")) target.push_back(folded(name));
            return fmt::format("{}", fmt::join(target, ","));
          }};
}

Field patterns(std::vector<std::string>& target) {
  return {"patterns, separated by commas, or none", [&target](std::string_view text) {
            if (!is_printable(text)) throw BadValue("has a character that no name has; remove it");
            const Words words = folded(trim(text)) == "none" ? Words{} : split_words(text, ",");
            target.assign(words.begin(), words.end());
            return target.empty() ? "none" : fmt::format("{}", fmt::join(target, ","));
          }};
}

Field reals_by_pattern(std::vector<std::pair<std::string, double>>& target, double least, double most) {
  return {"PATTERN=NUMBER, separated by commas, or none", [=, &target](std::string_view text) {
            std::vector<std::string> items;
            patterns(items).assign(text);
            target.clear();
            for (std::string& item : items) {
              const std::size_t sign = item.find('=');
              if (sign == 0 || sign == std::string::npos)
                throw BadValue(fmt::format(
                    "has {}; give a pattern and a number without blanks, such as embedding=0.5", item));
              auto& [pattern, value] = target.emplace_back(item.substr(0, sign), 0);
              item = fmt::format("{}={}", pattern, real(value, least, most).assign(item.substr(sign + 1)));
            }
            return items.empty() ? "none" : fmt::format("{}", fmt::join(items, ","));
          }};
}

Field one_of(Words words, std::function<void(std::size_t)> store) {
  const std::string accepts = alternatives(words);
  return {accepts, [accepts, words = std::move(words), store = std::move(store)](std::string_view text) {
            const auto is_meant = [given = folded(trim(text))](auto each) { return folded(each) == given; };
            const auto found = std::ranges::find_if(words, is_meant);
            if (found == words.end()) throw BadValue("is not one of the choices; use " + accepts);
            store(found - words.begin());
            return std::string(*found);
          }};
}

Field word(std::string& target, const Words& words) {
  return one_of(words, [&target, words](std::size_t position) { target = words[position]; });
}

}  // namespace lockstep::input
