#include "data/tokens/corpus.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "data/tokens/dataset.hpp"
#include "data/tokens/megatron_order.hpp"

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
    const std::array<Index, 4> bounds = split_entries(index.entries(), shares);
    part.entries = {bounds[which], bounds[which + 1]};
    part.tokens = index.tokens_of(part.entries);
  }
}

}  // namespace

Corpus::Corpus(Settings settings) : settings_(std::move(settings)) {
  for (const Split split : kSplits) {
    try {
      open(split);
    } catch (const InputError& error) {
      if (source(split).weights.empty() && begins_like_a_blend(source(split).text)) {
        throw SettingError(
            key(split),
            "is neither a dataset nor a blend; put a weight and a blank before each prefix, as "
            "in 0.7 web 0.3 code");
      }
      throw SettingError(key(split), fmt::format("cannot be used: {}", error.what()));
    }
    for (const Part& part : parts(split)) {
      if (order() != Order::megatron || !part.dataset->has_mask()) continue;
      throw SettingError("data.order",
                         fmt::format("would cut the examples of {} apart, and ignore their loss "
                                     "mask; pass --data.order=stream, which packs them whole",
                                     part.prefix));
    }
  }
  settle_tokenizer();
  settle_end_of_document();
  warn_of_defects();
}

void Corpus::open(Split split) {
  const auto number = static_cast<std::size_t>(split);
  std::vector<Part>& parts = parts_[number];
  if (is_divided() && split != Split::train) {
    parts = parts_.front();
  } else {
    for (const std::string& prefix : source(split).prefixes)
      parts.push_back({prefix, std::make_shared<const Dataset>(prefix)});
  }
  for (Part& part : parts) {
    cut(part, cuts_entries(part), is_divided() ? settings_.split : std::array{1.0, 0.0, 0.0},
        is_divided() ? number : 0);
  }
}

bool Corpus::cuts_entries(const Part& part) const {
  return order() == Order::megatron || part.dataset->has_mask();
}

std::string Corpus::key(Split split) const {
  constexpr std::array kKeys = {"data.train_path", "data.valid_path", "data.test_path"};
  return settings_.path.empty() ? kKeys[static_cast<std::size_t>(split)] : "data.path";
}

const Source& Corpus::source(Split split) const {
  return settings_.path.empty() ? settings_.split_paths[static_cast<std::size_t>(split)] : settings_.path;
}

Index Corpus::tokens(Split split) const {
  Index sum = 0;
  for (const Part& part : parts(split)) sum += part.tokens.size();
  return sum;
}

void Corpus::warn_of_defects() {
  std::set<std::string> defects;
  for (const Split split : kSplits) {
    for (const Part& part : parts(split)) {
      if (const auto defect = part.dataset->defect()) defects.insert(*defect);
    }
  }
  if (defects.empty()) return;
  warnings_.push_back(*defects.begin());
  if (defects.size() > 1)
    warnings_.back() += fmt::format(". Likewise in {}", counted(std::ssize(defects) - 1, "other dataset"));
}

}  // namespace lockstep::data
