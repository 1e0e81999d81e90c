#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "data/settings.hpp"

namespace lockstep::data {

class Dataset;

enum class Split { train, validation, test };

inline constexpr std::array<Split, 3> kSplits = {Split::train, Split::validation, Split::test};

// What one dataset gives to one split.
struct Part {
  std::string prefix;
  std::shared_ptr<const Dataset> dataset;
  Range tokens;
  Range entries;         // empty where the split goes by tokens
  Index first_pair = 0;  // the pairs of all parts are numbered in a row
};

// A run's datasets, divided among the three splits. Every rank opens it for itself, in a time that does not
// depend on their sizes.
class Corpus {
 public:
  // `later` is the training data of later phases, by its keys. Throws SettingError.
  explicit Corpus(Settings settings, const std::map<std::string, Source>& later = {});

  // The same, with the training data that `key` names. The held-out data stays.
  Corpus training_on(const std::string& key) const;

  Order order() const { return settings_.order; }
  // Whether data.split divides data.path, or each split has files of its own.
  bool is_divided() const { return !settings_.path.empty(); }
  // Whether a part's samples depend on its index.
  bool cuts_entries(const Part& part) const;
  bool cuts_long_examples() const { return settings_.long_examples == LongExamples::cut; }
  // With the end-of-document id, if the rules need one.
  const DocumentRules& documents() const { return settings_.documents; }

  // The key that names a split's data, and its value. There is a part for each of its prefixes.
  const std::string& key(Split split) const { return set_of(split).key; }
  const Source& source(Split split) const { return set_of(split).source; }
  const std::vector<Part>& parts(Split split) const { return set_of(split).parts; }
  // What data.split holds out for validation of the datasets that only later phases have.
  const std::vector<Part>& later_validation() const { return later_validation_; }
  Index tokens(Split split) const;

  // What the tokenizer needs, if a PREFIX.json or data.tokenizer says which it is.
  std::optional<Index> vocabulary() const { return vocabulary_; }
  // Empty if the tokenizer is unknown.
  const std::string& tokenizer_json() const { return tokenizer_json_; }

  // For the user: an index leaves out tokens, or data.tokenizer is not the one that made the data.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  struct Set {
    std::string key;
    Source source;
    std::vector<Part> parts;
  };

  const Set& set_of(Split split) const { return sets_[static_cast<std::size_t>(split)]; }
  void add_set(const std::string& key, const Source& source, Split split);
  std::vector<Part> open(const Source& source, Split split);
  void hold_out_of_later_phases();
  void settle_tokenizer();
  void consider_named_tokenizer(const Part* recorded);
  void settle_end_of_document();
  void warn_of_defects();
  const Part* find_part(bool (*is_wanted)(const Part&)) const;

  Settings settings_;
  std::vector<Set> sets_;  // of the three splits, and then the other phases' training data
  std::vector<Part> later_validation_;
  Index pairs_ = 0;
  std::optional<Index> vocabulary_;
  std::string tokenizer_json_;
  std::vector<std::string> warnings_;
};

}  // namespace lockstep::data
