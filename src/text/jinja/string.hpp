#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/budget.hpp"

namespace lockstep::text::jinja {

inline constexpr std::int32_t kNone = -1;
inline constexpr std::size_t kNowhere = std::string_view::npos;

// Where some bytes come from. Whoever makes the template's variables chooses the numbers.
struct Origin {
  // The string among the variables that they were taken from; none for the template's own text.
  std::int32_t source = kNone;
  // The message that they belong to. What a loop over messages writes belongs to the message of that pass.
  std::int32_t turn = kNone;

  bool operator==(const Origin&) const = default;
};

// UTF-8 that keeps the origin of each byte through all that a template does to it. Places are in bytes.
class String {
 public:
  String() = default;
  explicit String(std::string_view bytes, Origin origin = {}) : bytes_(bytes), last_(origin) {}

  std::string_view view() const { return bytes_; }
  std::size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  Origin origin_at(std::size_t at) const;

  // Calls visit(bytes, origin) for the runs of one origin.
  template <class Visit>
  void for_each_run(Visit visit, std::size_t begin = 0, std::size_t end = kNowhere) const {
    end = std::min(end, size());
    for (auto run = run_at(begin); begin < end; ++run) {
      Budget::spend(1);
      if (run == runs_.end()) return visit(view().substr(begin, end - begin), last_);
      const std::size_t stop = std::min(run->end, end);
      visit(view().substr(begin, stop - begin), run->origin);
      begin = stop;
    }
  }

  void append(std::string_view bytes, Origin origin = {});
  void append(const String& other, std::size_t begin = 0, std::size_t end = kNowhere);
  String slice(std::size_t begin, std::size_t end = kNowhere) const;

  // The result of the filter `safe`. Jinja escapes the HTML in what is added to such a string.
  bool is_markup = false;

 private:
  struct Run {
    std::size_t end;
    Origin origin;
  };

  Vector<Run>::const_iterator run_at(std::size_t at) const {
    return std::ranges::upper_bound(runs_, at, {}, &Run::end);
  }

  std::basic_string<char, std::char_traits<char>, CountingAllocator<char>> bytes_;
  Vector<Run> runs_;  // all but the last, so that most strings need none
  Origin last_;
};

// Returns the character at `at` and moves past it. It is negative for bytes that are not UTF-8.
std::int32_t take_code(std::string_view text, std::size_t& at);
void append_code(std::int32_t code, std::string& text);
Index count_characters(std::string_view text);
// The place that is `count` characters after `at`, or the end.
std::size_t skip_characters(std::string_view text, std::size_t at, Index count);

// The rest is as in Python.
bool is_space(std::int32_t code);
std::size_t find_in(std::string_view text, std::string_view part, std::size_t from = 0);

enum class Ends { left, right, both };
// Takes off `characters`, or else white space.
std::string_view strip(std::string_view text, Ends ends = Ends::both,
                       std::optional<std::string_view> characters = {});
String strip(const String& text, Ends ends, std::optional<std::string_view> characters);

// A negative `most` is no limit. The new text takes the origin of the old, if that has a source.
String replace(const String& text, std::string_view old, const String& with, Index most);
Vector<String> split_lines(const String& text, bool keep_ends);

String to_upper(const String& text);
String to_lower(const String& text);
String capitalize(const String& text);
String escape_html(const String& text);

}  // namespace lockstep::text::jinja
