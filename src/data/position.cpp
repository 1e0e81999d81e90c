#include "data/position.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "core/random.hpp"
#include "data/permutation.hpp"

namespace lockstep::data {
namespace {

template <class T>
T sum_over(const std::vector<DatasetPosition>& blend, T DatasetPosition::*member) {
  T total{};
  for (const DatasetPosition& part : blend) total += part.*member;
  return total;
}

// An index that only one of them reads is a change of data.order, which is judged as that.
bool has_other_index(const Identity& first, const Identity& second) {
  return !first.index.empty() && !second.index.empty() && first.index != second.index;
}

bool has_same_samples(const DatasetPosition& first, const DatasetPosition& second) {
  return first.cut == second.cut && first.sequence == second.sequence && first.epoch == second.epoch &&
         first.identity == second.identity;
}

// Other samples have no order in common with the earlier ones, so only the count of epochs carries over.
DatasetPosition recut(const DatasetPosition& before, DatasetPosition now) {
  const double epochs = static_cast<double>(before.samples) / std::max<Index>(before.epoch, 1);
  now.samples = std::llround(epochs * static_cast<double>(now.epoch));
  return now;
}

// Megatron's order joins the documents anew for each length, so it has no earlier samples to look back on.
bool is_resized(const DatasetPosition& before, const DatasetPosition& now) {
  return before.sequence != now.sequence && before.ordered == 0 && before.cut == now.cut &&
         before.identity == now.identity;
}

DatasetPosition resized(const DatasetPosition& before, const DatasetPosition& fresh) {
  DatasetPosition now = recut(before, fresh);
  now.place = before.place;
  const Index epochs = before.samples / before.epoch;
  const bool was_in_rest = before.samples < before.rest_end;
  if (was_in_rest) now.earlier = before.earlier;
  if (const Index begin = was_in_rest ? before.rest_begin : epochs * before.epoch; begin < before.samples)
    now.earlier.push_back({before.sequence, before.epoch, begin, before.samples, before.reshuffles});
  now.rest_begin = now.samples;
  now.rest_end = now.earlier.empty() ? now.samples : (epochs + 1) * now.epoch;
  return now;
}

}  // namespace

// The latest reshuffle applies first, since it draws from the order that the earlier ones left.
Index reshuffled(Index number, Index epoch_samples, std::span<const Reshuffle> reshuffles) {
  const Index epoch = number / epoch_samples;
  for (const Reshuffle& reshuffle : reshuffles | std::views::reverse) {
    const Range rest{std::max(reshuffle.from, epoch * epoch_samples), (epoch + 1) * epoch_samples};
    const RandomKey key = RandomKey(reshuffle.seed).at("reshuffle").at(rest.begin);
    if (number >= rest.begin) number = rest.begin + permute(number - rest.begin, rest.size(), key);
  }
  return number;
}

Index Position::epoch() const { return sum_over(blend, &DatasetPosition::epoch); }
Index Position::blend_samples() const { return sum_over(blend, &DatasetPosition::samples); }

std::string Position::fingerprint() const {
  return fingerprint_of(blend) + (validation.empty() ? "" : " data.valid_path=" + validation) +
         (test.empty() ? "" : " data.test_path=" + test);
}

std::string fingerprint_of(const std::vector<DatasetPosition>& blend) {
  const auto text_of = [](const Identity& identity) {
    return identity.content + (identity.index.empty() ? "" : "/" + identity.index);
  };
  if (blend.size() <= 1) return blend.empty() ? "" : text_of(blend.front().identity);
  const double total = sum_over(blend, &DatasetPosition::weight);
  RandomKey hash;
  for (const DatasetPosition& part : blend)
    hash = hash.at(fmt::format("{:.12g} {}", part.weight / total, text_of(part.identity)));
  return fmt::format("blend-{:016x}", hash.bits());
}

bool is_same_blend(const std::vector<DatasetPosition>& first, const std::vector<DatasetPosition>& second) {
  const double first_total = sum_over(first, &DatasetPosition::weight);
  const double second_total = sum_over(second, &DatasetPosition::weight);
  return std::ranges::equal(first, second, [&](const DatasetPosition& a, const DatasetPosition& b) {
    const double share = a.weight / first_total;
    return a.identity.content == b.identity.content && !has_other_index(a.identity, b.identity) &&
           std::abs(share - b.weight / second_total) <= 1e-12 * share;
  });
}

Continuation continue_at(const Position& past, const Position& fresh) {
  Continuation result{fresh};
  Position& position = result.position;
  position.samples = past.samples;
  position.seed = past.seed;
  position.dropped = past.blend;
  position.dropped.insert(position.dropped.end(), past.dropped.begin(), past.dropped.end());
  const bool same_blend = is_same_blend(past.blend, fresh.blend);

  for (DatasetPosition& part : position.blend) {
    const auto before = std::ranges::find(position.dropped, part.identity.content,
                                          [](const DatasetPosition& each) { return each.identity.content; });
    if (before != position.dropped.end()) {
      // The earlier weights may differ in their last bit, which can decide a sample.
      const double weight = same_blend ? before->weight : part.weight;
      std::string prefix = part.prefix;
      if (has_same_samples(*before, part)) {
        part = *before;
      } else if (is_resized(*before, part)) {
        result.resized.push_back(prefix);
        part = resized(*before, part);
      } else {
        result.recut.push_back(prefix);
        part = recut(*before, part);
      }
      part.weight = weight;
      part.prefix = std::move(prefix);
      position.dropped.erase(before);
    }
    if (fresh.seed != (part.reshuffles.empty() ? past.seed : part.reshuffles.back().seed))
      part.reshuffles.push_back({part.samples, fresh.seed});
  }
  position.blend_start =
      same_blend && result.recut.empty() && result.resized.empty() ? past.blend_start : past.samples;
  return result;
}

}  // namespace lockstep::data
