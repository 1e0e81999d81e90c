#include "data/corpus.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <sstream>
#include <stdexcept>

#include "core/error.hpp"
#include "data/dataset.hpp"
#include "data/permutation.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {
namespace {

// 0.7 web 0.3 code
bool looks_like_a_blend(const std::string& path) {
  std::istringstream words(path);
  double weight = 0;
  return words >> weight && words.peek() == ' ';
}

std::shared_ptr<const Dataset> open_dataset(const std::string& path) {
  try {
    return std::make_shared<const Dataset>(path);
  } catch (const InputError& error) {
    if (looks_like_a_blend(path)) {
      throw SettingError("data.path", "is a blend, which this version cannot read; give one prefix");
    }
    throw SettingError("data.path", fmt::format("cannot be used: {}", error.what()));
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

std::array<Index, 4> split_bounds(Index tokens, const std::array<double, 3>& shares) {
  const double total = shares[0] + shares[1] + shares[2];
  const auto after = [&](double share) { return std::llround(share / total * static_cast<double>(tokens)); };
  return {0, after(shares[0]), after(shares[0] + shares[1]), tokens};
}

}  // namespace

Corpus::Corpus(const Settings& settings)
    : dataset_(open_dataset(settings.path)), bounds_(split_bounds(dataset_->tokens(), settings.split)) {
  const auto named = settings.tokenizer.empty() ? nullptr : open_named_tokenizer(settings.tokenizer);
  if (const auto& manifest = dataset_->manifest()) {
    vocabulary_ = manifest->vocabulary;
    tokenizer_json_ = manifest->tokenizer;
  } else if (named) {
    vocabulary_ = named->vocabulary();
    tokenizer_json_ = named->json();
  }
}

Range Corpus::range(Split split) const {
  const auto number = static_cast<std::size_t>(split);
  return {bounds_[number], bounds_[number + 1]};
}

std::string Corpus::fingerprint() const {
  // Few and long runs, because a parallel file system charges by the request.
  constexpr Index kRuns = 64;
  constexpr Index kRunLength = 32768;
  std::uint64_t sum = 0;
  for (Index run = 0; run < kRuns; ++run) {
    const Range share = share_of(tokens(), kRuns, run);
    sum += dataset_->checksum({share.begin, std::min(share.end, share.begin + kRunLength)});
  }
  return fmt::format("{}-{:016x}", tokens(), sum);
}

Samples::Samples(const Corpus& corpus, Split split, Index sequence, Index vocabulary, RandomKey key)
    : dataset_(corpus.dataset_),
      first_token_(corpus.range(split).begin),
      sequence_(sequence),
      vocabulary_(vocabulary),
      per_epoch_(std::max<Index>(corpus.tokens(split) - 1, 0) / sequence),
      key_(key) {}

void Samples::read(Index sample, std::span<std::int32_t> window) const {
  if (sample < 0 || per_epoch_ == 0 || std::ssize(window) != sequence_ + 1) {
    throw std::logic_error(fmt::format("cannot read sample {} into {} ids from {} windows of {}", sample,
                                       window.size(), per_epoch_, sequence_ + 1));
  }
  const Index epoch = sample / per_epoch_;
  const Index chosen = permute(sample % per_epoch_, per_epoch_, key_.at(epoch));
  dataset_->read(first_token_ + chosen * sequence_, window, vocabulary_);
}

}  // namespace lockstep::data
