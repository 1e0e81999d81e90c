// Which tokenizer a corpus of several datasets has, and where its documents end.
#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.hpp"
#include "data/tokens/corpus.hpp"
#include "data/tokens/dataset.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {
namespace {

std::unique_ptr<text::Tokenizer> open_named_tokenizer(const std::string& name) {
  try {
    return text::open_tokenizer(name);
  } catch (const InputError& error) {
    throw SettingError(
        "data.tokenizer",
        fmt::format("cannot be used: {}; leave it out and set model.vocabulary", error.what()));
  }
}

std::unique_ptr<text::Tokenizer> tokenizer_of(const Part& part) {
  return text::tokenizer_from_json(part.dataset->manifest()->tokenizer);
}

}  // namespace

// A model and its instruction-tuned version have different files, and the same ids but for a few more. The
// run keeps the tokenizer with the most ids, and among those one that has formatted chats.
void Corpus::settle_tokenizer() {
  const Part* kept = nullptr;
  const auto standing = [](const Part& part) {
    return std::pair(part.dataset->manifest()->vocabulary, part.dataset->has_mask());
  };
  std::set<std::string_view> checked;  // rebuilding a tokenizer takes a moment
  for (const Split split : kSplits) {
    for (const Part& part : parts(split)) {
      if (!part.dataset->manifest() || !checked.insert(part.dataset->manifest()->tokenizer).second) continue;
      const Part* other = std::exchange(kept, &part);
      if (other == nullptr) continue;
      if (standing(*other) >= standing(*kept)) std::swap(kept, other);
      const auto fuller = tokenizer_of(*kept);
      const auto lesser = tokenizer_of(*other);
      if (!text::find_mismatch(*lesser, *fuller)) continue;
      throw SettingError(
          key(split),
          fmt::format("mixes tokenizers: {} has {}, and {} has {}; prepare them with the same one",
                      kept->prefix, fuller->describe(), other->prefix, lesser->describe()));
    }
  }
  if (kept != nullptr) {
    vocabulary_ = kept->dataset->manifest()->vocabulary;
    tokenizer_json_ = kept->dataset->manifest()->tokenizer;
  }
  if (!settings_.tokenizer.empty()) consider_named_tokenizer(kept);
}

// data.tokenizer speaks for the datasets that do not record theirs.
void Corpus::consider_named_tokenizer(const Part* recorded) {
  const auto named = open_named_tokenizer(settings_.tokenizer);
  const Part* const unrecorded = find_part([](const Part& part) { return !part.dataset->manifest(); });
  if (recorded != nullptr && named->json() != tokenizer_json_) {
    const auto own = tokenizer_of(*recorded);
    const bool is_fuller = named->vocabulary() > own->vocabulary();
    const bool differs =
        text::find_mismatch(is_fuller ? *own : *named, is_fuller ? *named : *own).has_value();
    if (differs && unrecorded != nullptr) {
      throw SettingError("data.tokenizer",
                         fmt::format("gives {} other ids than {} has, which was made with {}; prepare them "
                                     "with the same tokenizer",
                                     unrecorded->prefix, recorded->prefix, own->describe()));
    }
    if (differs) {
      warnings_.push_back(
          fmt::format("{} was not made with the tokenizer {}, but with {}, which the run keeps",
                      recorded->prefix, settings_.tokenizer, own->describe()));
    }
  }
  if (unrecorded != nullptr && named->vocabulary() > vocabulary_.value_or(0)) {
    vocabulary_ = named->vocabulary();
    tokenizer_json_ = named->json();
  }
}

void Corpus::settle_end_of_document() {
  DocumentRules& rules = settings_.documents;
  if (!rules.any() || rules.end_id) return;
  if (tokenizer_json_.empty()) {
    throw SettingError(
        "data.end_of_document",
        "must be given to mask or reset at the ends of documents, because the tokenizer is not "
        "known; set it to their id, or set data.tokenizer");
  }
  // The rules are for running text, and a tuned model's tokenizer often ends with another token.
  const Part* const running =
      find_part([](const Part& part) { return part.dataset->manifest() && !part.dataset->has_mask(); });
  rules.end_id = (running != nullptr ? tokenizer_of(*running) : text::tokenizer_from_json(tokenizer_json_))
                     ->end_of_document();
}

const Part* Corpus::find_part(bool (*is_wanted)(const Part&)) const {
  for (const std::vector<Part>& parts : parts_) {
    if (const auto found = std::ranges::find_if(parts, is_wanted); found != parts.end()) return &*found;
  }
  return nullptr;
}

}  // namespace lockstep::data
