#include "data/tokens/corpus.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "data/tokens/dataset.hpp"
#include "data/tokens/megatron_order.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {
namespace {

// 0.7 web 0.3
bool begins_like_a_blend(const std::string& path) {
  std::istringstream words(path);
  double weight = 0;
  return words >> weight && (words.peek() == ' ' || words.peek() == ',');
}

std::array<Index, 4> split_tokens(Index tokens, const std::array<double, 3>& shares) {
  const double total = shares[0] + shares[1] + shares[2];
  const auto after = [&](double share) { return std::llround(share / total * static_cast<double>(tokens)); };
  return {0, after(shares[0]), after(shares[0] + shares[1]), tokens};
}

// Sets the ranges of `part` to share number `which` of its dataset.
void cut(Part& part, bool by_entries, const std::array<double, 3>& shares, std::size_t which) {
  const IndexFile& index = part.dataset->index();
  if (!by_entries) {
    const std::array<Index, 4> bounds = split_tokens(index.tokens(), shares);
    part.tokens = {bounds[which], bounds[which + 1]};
  } else {
    const Index each = part.dataset->entries_per_example();
    const std::array<Index, 4> bounds = split_entries(index.entries() / each, shares);
    part.entries = {each * bounds[which], each * bounds[which + 1]};
    part.tokens = index.tokens_of(part.entries);
  }
}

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

Corpus::Corpus(Settings settings, const std::map<std::string, Source>& later)
    : settings_(std::move(settings)) {
  constexpr std::array kKeys = {"data.train_path", "data.valid_path", "data.test_path"};
  for (const Split split : kSplits) {
    const auto number = static_cast<std::size_t>(split);
    add_set(is_divided() ? "data.path" : kKeys[number],
            is_divided() ? settings_.path : settings_.split_paths[number], split);
  }
  for (const auto& [key, source] : later) add_set(key, source, Split::train);
  if (is_divided()) hold_out_of_later_phases();
  settle_tokenizer();
  settle_end_of_document();
  warn_of_defects();
}

Corpus Corpus::training_on(const std::string& key) const {
  Corpus corpus = *this;
  std::iter_swap(corpus.sets_.begin(), std::ranges::find(corpus.sets_, key, &Set::key));
  return corpus;
}

void Corpus::add_set(const std::string& key, const Source& source, Split split) {
  try {
    sets_.push_back({key, source, open(source, split)});
  } catch (const InputError& error) {
    if (source.weights.empty() && begins_like_a_blend(source.text)) {
      throw SettingError(key,
                         "is neither a dataset nor a blend; put a weight and a blank before each prefix, as "
                         "in 0.7 web 0.3 code");
    }
    throw SettingError(key, fmt::format("cannot be used: {}", error.what()));
  }
  for (const Part& part : sets_.back().parts) {
    if (order() != Order::megatron || !part.dataset->has_mask()) continue;
    throw SettingError("data.order", fmt::format("would cut the examples of {} apart, and ignore their loss "
                                                 "mask; pass --data.order=stream, which packs them whole",
                                                 part.prefix));
  }
}

std::vector<Part> Corpus::open(const Source& source, Split split) {
  std::vector<Part> opened;
  if (is_divided() && split != Split::train) {
    opened = parts(Split::train);
  } else {
    for (const std::string& prefix : source.prefixes)
      opened.push_back({prefix, std::make_shared<const Dataset>(prefix)});
  }
  for (Part& part : opened) {
    cut(part, cuts_entries(part), is_divided() ? settings_.split : std::array{1.0, 0.0, 0.0},
        is_divided() ? static_cast<std::size_t>(split) : 0);
    part.first_pair = pairs_;
    if (part.dataset->has_pairs()) pairs_ += part.entries.size() / 2;
  }
  return opened;
}

void Corpus::hold_out_of_later_phases() {
  std::set<std::string_view> seen;
  for (const Set& set : sets_) {
    for (const Part& part : set.parts) {
      if (!seen.insert(part.prefix).second || set.key == key(Split::train)) continue;
      cut(later_validation_.emplace_back(part), cuts_entries(part), settings_.split,
          static_cast<std::size_t>(Split::validation));
    }
  }
}

bool Corpus::cuts_entries(const Part& part) const {
  return order() == Order::megatron || part.dataset->has_mask();
}

Index Corpus::tokens(Split split) const {
  Index sum = 0;
  for (const Part& part : parts(split)) sum += part.tokens.size();
  return sum;
}

void Corpus::warn_of_defects() {
  std::set<std::string> defects;
  for (const Set& set : sets_) {
    for (const Part& part : set.parts) {
      if (const auto defect = part.dataset->defect()) defects.insert(*defect);
    }
  }
  if (defects.empty()) return;
  warnings_.push_back(*defects.begin());
  if (defects.size() > 1)
    warnings_.back() += fmt::format(". Likewise in {}", counted(std::ssize(defects) - 1, "other dataset"));
}

// Which tokenizer a corpus of several datasets has, and where its documents end.

// A model and its instruction-tuned version have different files, and the same ids but for a few more. The
// run keeps the tokenizer with the most ids, and among those one that has formatted chats.
void Corpus::settle_tokenizer() {
  const Part* kept = nullptr;
  const auto standing = [](const Part& part) {
    return std::pair(part.dataset->manifest()->vocabulary, part.dataset->has_mask());
  };
  std::set<std::string_view> checked;  // rebuilding a tokenizer takes a moment
  for (const Set& set : sets_) {
    for (const Part& part : set.parts) {
      if (!part.dataset->manifest() || !checked.insert(part.dataset->manifest()->tokenizer).second) continue;
      const Part* other = std::exchange(kept, &part);
      if (other == nullptr) continue;
      if (standing(*other) >= standing(*kept)) std::swap(kept, other);
      const auto fuller = tokenizer_of(*kept);
      const auto lesser = tokenizer_of(*other);
      if (!text::find_mismatch(*lesser, *fuller)) continue;
      throw SettingError(
          set.key, fmt::format("mixes tokenizers: {} has {}, and {} has {}; prepare them with the same one",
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
  for (const Set& set : sets_) {
    if (const auto found = std::ranges::find_if(set.parts, is_wanted); found != set.parts.end())
      return &*found;
  }
  return nullptr;
}

}  // namespace lockstep::data
