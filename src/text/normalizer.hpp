#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "text/pattern.hpp"
#include "text/segment.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {

struct Lowercase {};

struct StripSpaces {
  bool left;
  bool right;
};

struct Prepend {
  std::string prefix;
};

struct Replace {
  Pattern pattern;
  std::string content;
};

using Normalization = std::variant<Form, Lowercase, StripSpaces, Prepend, Replace>;

// The result is `segment` itself, or is held by `rewriter`.
Segment replaced(const Replace& step, const Segment& segment, Rewriter& rewriter);

// Applies the steps of a tokenizer's normalizer. One thread uses it at a time.
class Normalizer {
 public:
  explicit Normalizer(std::span<const Normalization> steps) : steps_(steps), rewriters_(steps.size()) {}

  // The result lasts until the next call. Throws InputError if it would be many times as long.
  Segment apply(Segment segment);

 private:
  std::span<const Normalization> steps_;
  std::vector<Rewriter> rewriters_;
};

// Whether the halves are normalized as the whole is. If so, `cut` becomes the characters at the cut after it.
bool carry_cut(std::span<const Normalization> steps, Cut& cut);

// Whether a step treats the start of a segment differently, unless it continues another.
bool changes_starts(std::span<const Normalization> steps);

}  // namespace lockstep::text
