#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::text {

// A part of a text on its way to ids, with what later steps need to know about its origin.
struct Segment {
  std::string_view text;
  const std::uint8_t* marks = nullptr;  // for each byte, if the ids are to be marked
  std::size_t lead = 0;                 // so many bytes stem from the first character of the whole text
  bool continues = false;               // its start is a cut in a longer segment

  Segment slice(std::size_t begin, std::size_t end) const {
    return {{text.data() + begin, end - begin},
            marks == nullptr ? nullptr : marks + begin,
            lead - std::min(lead, begin),
            continues && begin == 0};
  }

  bool is_marked() const { return std::find(marks, marks + text.size(), 1) != marks + text.size(); }
};

// Makes a changed copy of a segment, from left to right, and holds it until the next start().
class Rewriter {
 public:
  void start(const Segment& source) {
    source_ = source;
    text_.clear();
    marks_.clear();
    lead_ = 0;
  }

  void keep(std::size_t begin, std::size_t end) {
    if (begin == end) return;
    if (begin < source_.lead) lead_ = text_.size() + std::min(end, source_.lead) - begin;
    text_.append(source_.text.data() + begin, end - begin);
    if (source_.marks != nullptr) marks_.insert(marks_.end(), source_.marks + begin, source_.marks + end);
  }

  // New text, which stems from the source's byte at `origin`.
  void put(std::string_view text, std::size_t origin) {
    text_ += text;
    if (origin < source_.lead) lead_ = text_.size();
    if (source_.marks != nullptr) marks_.resize(text_.size(), source_.marks[origin]);
  }

  // Keeps the whole source, but puts `text` for each `byte`.
  void keep_replacing(char byte, std::string_view text);

  Segment result() const {
    return {text_, source_.marks == nullptr ? nullptr : marks_.data(), lead_, source_.continues};
  }

 private:
  Segment source_;
  std::string text_;
  std::vector<std::uint8_t> marks_;
  std::size_t lead_ = 0;
};

// Three characters in a row, of which the first two are to be cut apart. Each step of a tokenizer says
// whether the cut is safe from it, and what it makes of them. A negative code is one that is not known.
struct Cut {
  std::int32_t before;
  std::int32_t after;
  std::int32_t next;
};

}  // namespace lockstep::text
