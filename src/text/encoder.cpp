#include "text/encoder.hpp"

#include <algorithm>

#include "text/normalizer.hpp"
#include "text/pre_tokenizer.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

// Writes the tokens that are found, and calls `between` with the text around them.
template <class Between>
void split_at_tokens(const TokenFinder& finder, const Segment& segment, MergeWriter& writer,
                     Between between) {
  TokenFinder::Found last{};
  while (const auto found = finder.find(segment.text, last)) {
    if (last.end < found->begin) between(segment.slice(last.end, found->begin));
    writer.add_token(found->id, segment.slice(found->begin, found->end));
    last = *found;
  }
  between(segment.slice(last.end, segment.text.size()));
}

}  // namespace

Encoder::Encoder(const Definition& definition) : definition_(definition), merger_(definition) {
  Normalizer normalizer(definition.normalizer);
  for (const AddedToken& token : definition.added) {
    if (token.normalized) {
      normalized_.add(normalizer.apply({token.content}).text, token);
    } else {
      raw_.add(token.content, token);
    }
  }
}

void Encoder::write(Segment whole, bool find_added, MergeWriter& writer) const {
  if (whole.text.empty()) return;
  if (!whole.continues) whole.lead = character_at(whole.text, 0).bytes;
  Normalizer normalizer(definition_.normalizer);
  PreTokenizer pre_tokenizer(definition_.pre_tokenizer, writer);
  if (!find_added) return pre_tokenizer.apply(normalizer.apply(whole));
  split_at_tokens(raw_, whole, writer, [&](const Segment& raw) {
    split_at_tokens(normalized_, normalizer.apply(raw), writer,
                    [&](const Segment& normal) { pre_tokenizer.apply(normal); });
  });
}

void Encoder::encode(std::string_view text, bool find_added, std::vector<std::int32_t>& ids,
                     bool continues) const {
  MergeWriter writer(merger_, ids, nullptr);
  write({.text = text, .continues = continues}, find_added, writer);
}

void Encoder::encode_marked(std::string_view text, std::span<const Range> marked,
                            std::vector<std::int32_t>& ids, std::vector<std::uint8_t>& marks) const {
  std::vector<std::uint8_t> byte_marks(text.size());
  for (const Range& range : marked) {
    for (Index at = range.begin; at < std::min(range.end, std::ssize(text)); ++at) byte_marks[at] = 1;
  }
  MergeWriter writer(merger_, ids, &marks);
  write({.text = text, .marks = byte_marks.data()}, /*find_added=*/true, writer);
}

bool Encoder::can_cut(Cut cut) const {
  if (cut.before < 0 || cut.after < 0) return false;
  const bool finds_added = !definition_.as_megatron;
  const bool starts_matter =
      changes_starts(definition_.normalizer) || changes_starts(definition_.pre_tokenizer);
  if (finds_added && !raw_.ignores_cut(cut, starts_matter)) return false;
  if (!carry_cut(definition_.normalizer, cut)) return false;
  if (finds_added && !normalized_.ignores_cut(cut, starts_matter)) return false;
  const CutEffect effect = effect_of_cut(definition_.pre_tokenizer, cut);
  return effect == CutEffect::none || (effect == CutEffect::splits_piece && merger_.ignores_cut(cut));
}

std::size_t Encoder::last_cut(std::string_view text, std::size_t searched) const {
  // Two whole characters follow a cut, whatever the text ends with.
  constexpr std::size_t kTwoCharacters = 8;
  for (std::size_t at = text.size() - std::min(text.size(), kTwoCharacters);
       at > 0 && at + kTwoCharacters > searched; --at) {
    if (is_continuation(text[at])) continue;
    std::size_t end = at;
    const std::int32_t after = take_code(text, end);
    if (can_cut({character_before(text, at).code, after, take_code(text, end)})) return at;
  }
  return 0;
}

}  // namespace lockstep::text
