#include "text/encoder.hpp"

#include <algorithm>

namespace lockstep::text {
namespace {

std::size_t pair_before(std::string_view text, std::size_t at) {
  return static_cast<unsigned char>(text[at - 1]) << 8 | static_cast<unsigned char>(text[at]);
}

}  // namespace

void Encoder::AddedTokens::add(const std::string& content, std::int32_t id) {
  ids_[content] = id;
  lengths_.insert(content.size());
  first_bytes_.set(static_cast<unsigned char>(content.front()));
}

template <class Between>
void Encoder::AddedTokens::split(std::string_view text, std::vector<std::int32_t>& ids,
                                 Between between) const {
  std::size_t done = 0;
  for (std::size_t at = 0; !ids_.empty() && at < text.size(); ++at) {
    if (!first_bytes_[static_cast<unsigned char>(text[at])]) continue;
    for (const std::size_t length : lengths_) {
      const auto token = ids_.find(text.substr(at, length));
      if (token == ids_.end()) continue;
      between(text.substr(done, at - done));
      ids.push_back(token->second);
      done = at + token->first.size();
      at = done - 1;
      break;
    }
  }
  between(text.substr(done));
}

Encoder::Encoder(const Definition& definition) : definition_(definition), merger_(definition) {
  for (const AddedToken& token : definition.added) {
    std::string storage;
    const std::string content(token.normalized && definition.nfc ? to_nfc(token.content, storage)
                                                                 : token.content);
    (token.normalized ? normalized_ : raw_).add(content, token.id);
    for (std::size_t at = 1; at < content.size(); ++at) neighbours_.set(pair_before(content, at));
  }
}

void Encoder::encode(std::string_view text, bool find_added, std::vector<std::int32_t>& ids) const {
  std::string storage;
  const auto normalize = [&](std::string_view raw) { return definition_.nfc ? to_nfc(raw, storage) : raw; };
  const auto merge = [&](std::string_view normal) { merger_.encode(normal, ids); };
  if (!find_added) return merge(normalize(text));
  raw_.split(text, ids, [&](std::string_view raw) { normalized_.split(normalize(raw), ids, merge); });
}

void Encoder::encode_marked(std::string_view text, std::span<const Range> marked,
                            std::vector<std::int32_t>& ids, std::vector<std::uint8_t>& marks) const {
  std::string normal;
  std::string storage;
  std::vector<Range> ranges;
  Index done = 0;
  const auto advance = [&](Index end) {
    const std::string_view raw = text.substr(done, end - done);
    normal += definition_.nfc ? to_nfc(raw, storage) : raw;
    done = end;
    return std::ssize(normal);
  };
  for (const Range& range : marked) {
    if (!range.empty()) ranges.push_back({advance(range.begin), advance(range.end)});
  }
  advance(std::ssize(text));

  const std::size_t first = ids.size();
  encode(text, /*find_added=*/true, ids);
  const auto is_lacking = [&](Index at) {
    return at < std::ssize(normal) &&
           definition_.byte_ids[static_cast<unsigned char>(normal[at])] == kNoToken;
  };
  auto range = ranges.begin();
  for (Index at = 0; const std::int32_t id : std::span(ids).subspan(first)) {
    const std::string& token = definition_.tokens[id];
    while (!definition_.unknown && is_lacking(at) && normal[at] != token.front()) ++at;
    const Index end = at + (id == definition_.unknown && is_lacking(at) ? 1 : std::ssize(token));
    while (range != ranges.end() && range->end <= at) ++range;
    marks.push_back(range != ranges.end() && range->begin < end ? 1 : 0);
    at = end;
  }
}

bool Encoder::can_cut(std::string_view text, std::size_t at, Character before) const {
  const Character after = character_at(text, at);
  if (!merger_.is_bytewise() && !always_parts(definition_.splitting, before, after)) return false;
  if (!definition_.as_megatron && neighbours_[pair_before(text, at)]) return false;
  // NFC must leave both as they are, and it would join a mark to the second.
  return !definition_.nfc || (is_nfc_starter(before.code) && is_nfc_starter(after.code) &&
                              is_nfc_starter(character_at(text, at + after.bytes).code));
}

std::size_t Encoder::last_cut(std::string_view text, std::size_t searched) const {
  constexpr std::size_t kTwoCharacters = 8;
  constexpr std::size_t kWindow = 256;
  // Characters are read forwards, so it searches windows from the back. They overlap by a character.
  for (std::size_t end = text.size() - std::min(text.size(), kTwoCharacters);
       end > 0 && end + kTwoCharacters > searched;) {
    const std::size_t begin = end - std::min(end, kWindow);
    std::size_t at = begin;
    while (at < begin + 3 && is_continuation(text[at])) ++at;
    std::size_t cut = 0;
    while (at < end) {
      const Character before = character_at(text, at);
      at += before.bytes;
      if (at <= end && can_cut(text, at, before)) cut = at;
    }
    if (cut > 0) return cut;
    end = begin == 0 ? 0 : begin + 3;
  }
  return 0;
}

}  // namespace lockstep::text
