#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "text/pattern.hpp"
#include "text/segment.hpp"

namespace lockstep::text {

// What becomes of the matches.
enum class Behavior : std::uint8_t { isolated, removed, contiguous, merged_with_previous, merged_with_next };

struct Split {
  Pattern pattern;
  Behavior behavior = Behavior::isolated;
  bool invert = false;  // what lies between the matches counts as the matches
};

// Turns spaces into a character, and puts that before a segment that does not begin with it.
struct Metaspace {
  enum class Scheme : std::uint8_t { always, first, never };
  std::string replacement;
  Scheme scheme;
};

using PreTokenization = std::variant<Split, Metaspace>;

class MergeWriter;

// Cuts normalized text into the pieces within which tokens are merged. One thread uses it at a time.
class PreTokenizer {
 public:
  // Keeps references.
  PreTokenizer(std::span<const PreTokenization> steps, MergeWriter& writer);

  // Hands the pieces to the writer.
  void apply(const Segment& segment);

 private:
  struct Stage {
    std::optional<Search> search;
    Rewriter rewriter;
  };

  void pass_on(std::size_t step, const Segment& segment);
  void write_pieces();
  void split(std::size_t step, Segment segment);
  void mark_spaces(std::size_t step, const Segment& segment);

  std::span<const PreTokenization> steps_;
  MergeWriter& writer_;
  std::vector<Stage> stages_;
  std::vector<Segment> pieces_;  // not yet written
};

enum class CutEffect : std::uint8_t {
  none,          // a piece ends there in any text
  splits_piece,  // at most, one piece becomes two
  unknown,
};

// For splits_piece, `cut` becomes the characters at the cut after the steps.
CutEffect effect_of_cut(std::span<const PreTokenization> steps, Cut& cut);

// Whether a step treats the start of a segment differently, unless it continues another.
bool changes_starts(std::span<const PreTokenization> steps);

}  // namespace lockstep::text
