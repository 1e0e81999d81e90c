#include "text/pre_tokenizer.hpp"

#include <algorithm>

#include "text/merger.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

constexpr std::size_t kPiecesAtOnce = 32;

// Whether a stretch, a match or what lies between two, goes into one piece with the stretch before it.
bool joins_previous(Behavior behavior, bool was_match, bool is_match) {
  switch (behavior) {
    case Behavior::contiguous: return was_match == is_match;
    case Behavior::merged_with_previous: return !was_match && is_match;
    case Behavior::merged_with_next: return was_match && !is_match;
    default: return false;
  }
}

CutEffect effect_of_split(const Split& split, const Cut& cut) {
  const Pattern& pattern = split.pattern;
  if (!pattern.ignores_cut(cut.before, cut.after)) return CutEffect::unknown;
  const bool ends_match = pattern.always_holds(cut.before);
  const bool begins_match = pattern.always_holds(cut.after);
  if (split.behavior == Behavior::isolated || split.behavior == Behavior::removed)
    return ends_match || begins_match ? CutEffect::none : CutEffect::splits_piece;

  const bool ends_gap = !pattern.may_hold(cut.before);
  const bool begins_gap = !pattern.may_hold(cut.after);
  if (ends_gap && begins_gap) return CutEffect::splits_piece;
  const bool is_known = (ends_match || ends_gap) && (begins_match || begins_gap);
  const bool joins = joins_previous(split.behavior, ends_match != split.invert, begins_match != split.invert);
  return is_known && !joins ? CutEffect::none : CutEffect::unknown;
}

bool prefixes_all(const PreTokenization& step) {
  const auto* metaspace = std::get_if<Metaspace>(&step);
  return metaspace != nullptr && metaspace->scheme == Metaspace::Scheme::always;
}

}  // namespace

PreTokenizer::PreTokenizer(std::span<const PreTokenization> steps, MergeWriter& writer)
    : steps_(steps), writer_(writer), stages_(steps.size()) {
  pieces_.reserve(kPiecesAtOnce);
  for (std::size_t step = 0; step < steps.size(); ++step) {
    if (const auto* split = std::get_if<Split>(&steps[step])) stages_[step].search.emplace(split->pattern);
  }
}

inline void PreTokenizer::pass_on(std::size_t step, const Segment& segment) {
  if (segment.text.empty()) return;
  if (step == steps_.size()) {
    pieces_.push_back(segment);
    if (pieces_.size() == kPiecesAtOnce) write_pieces();
    return;
  }
  return std::holds_alternative<Split>(steps_[step]) ? split(step, segment) : mark_spaces(step, segment);
}

void PreTokenizer::write_pieces() {
  writer_.add_pieces(pieces_);
  pieces_.clear();
}

void PreTokenizer::apply(const Segment& segment) {
  pass_on(0, segment);
  write_pieces();
}

void PreTokenizer::split(std::size_t step, Segment segment) {
  const Behavior behavior = std::get<Split>(steps_[step]).behavior;
  const bool invert = std::get<Split>(steps_[step]).invert;
  Search& search = stages_[step].search.value();
  segment.continues = false;  // see effect_of_cut()
  Match piece{0, 0};          // may yet grow
  std::optional<bool> was_match;
  const auto end_piece = [&] {
    if (behavior != Behavior::removed || was_match != true)
      pass_on(step + 1, segment.slice(piece.begin, piece.end));
    piece.begin = piece.end;
  };
  const auto add = [&](std::size_t end, bool is_match) {
    if (was_match && !joins_previous(behavior, *was_match, is_match)) end_piece();
    piece.end = end;
    was_match = is_match;
  };
  search.start(segment.text);
  while (const std::optional<Match> match = search.next()) {
    if (match->begin > piece.end) add(match->begin, invert);
    add(match->end, !invert);
  }
  if (piece.end < segment.text.size()) add(segment.text.size(), invert);
  end_piece();
}

void PreTokenizer::mark_spaces(std::size_t step, const Segment& segment) {
  const auto& [replacement, scheme] = std::get<Metaspace>(steps_[step]);
  const std::string_view text = segment.text;
  Rewriter& rewriter = stages_[step].rewriter;
  rewriter.start(segment);
  const bool is_due =
      scheme == Metaspace::Scheme::always || (scheme == Metaspace::Scheme::first && segment.lead > 0);
  if (is_due && !segment.continues && !text.starts_with(' ') && !text.starts_with(replacement))
    rewriter.put(replacement, 0);
  rewriter.keep_replacing(' ', replacement);
  pass_on(step + 1, rewriter.result());
  write_pieces();  // while the rewriter holds them
}

CutEffect effect_of_cut(std::span<const PreTokenization> steps, Cut& cut) {
  bool is_split = false;
  for (const PreTokenization& step : steps) {
    if (const auto* split = std::get_if<Split>(&step)) {
      if (const CutEffect effect = effect_of_split(*split, cut); effect != CutEffect::splits_piece)
        return effect;
      is_split = true;
      continue;
    }
    // The second half cannot tell whether its first piece is a whole one, and gives it the prefix.
    if (is_split && prefixes_all(step)) return CutEffect::unknown;
    const std::int32_t replacement = only_code_of(std::get<Metaspace>(step).replacement);
    if (cut.before == ' ') cut.before = replacement;
    if (cut.after == ' ') cut.after = replacement;
  }
  return CutEffect::splits_piece;
}

bool changes_starts(std::span<const PreTokenization> steps) {
  return std::ranges::any_of(steps, prefixes_all);
}

}  // namespace lockstep::text
