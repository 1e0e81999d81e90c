#include "data/passages.hpp"

#include <algorithm>
#include <numeric>

namespace lockstep::data {
namespace {

Index common_length(const Passage& one, const Passage& other) {
  const Index most = std::min(one.length(), other.length());
  Index length = 0;
  while (length < most && one[length] == other[length]) ++length;
  return length;
}

bool sorts_before(const Passage& one, const Passage& other) {
  const Index at = common_length(one, other);
  return at < other.length() && (at == one.length() || one[at] < other[at]);
}

// In trees that are written depth first, a token's position is its depth, and that tells their shape.
void mark_trees(const Sample& sample) {
  const auto size = static_cast<std::int32_t>(sample.positions.size());
  for (std::int32_t t = 0; t < size; ++t)
    sample.first_visible[t] = sample.positions[t] == 0 ? t : sample.first_visible[t - 1];
  for (std::int32_t t = size - 1; t >= 0; --t) {
    std::int32_t next = t + 1;
    while (next < size && sample.positions[next] > sample.positions[t]) next = sample.visible_until[next];
    sample.visible_until[t] = next;
  }
}

}  // namespace

// Sorted, the passages are the depth-first order of the tree of their tokens.
PackedPassages::PackedPassages(std::span<const Passage> passages, Index sequence, Index longest_shared)
    : passages_(passages) {
  for (Index number = 0; number < std::ssize(passages); ++number) branches_.push_back({number});
  std::ranges::stable_sort(
      branches_, sorts_before, [&](const Branch& each) -> auto& { return passages[each.passage]; });
  Index tokens = 0;
  Index targets = 0;
  const Passage* before = nullptr;
  for (Branch& branch : branches_) {
    const Passage& passage = passages[branch.passage];
    if (before != nullptr && std::max(before->length(), passage.length()) <= longest_shared)
      branch.shared = common_length(*before, passage);
    tokens += passage.length() - branch.shared;
    targets += passage.targets();
    if (before == nullptr || std::max(tokens, targets) > sequence) {
      firsts_.push_back(&branch - branches_.data());
      branch.shared = 0;
      tokens = passage.length();
      targets = passage.targets();
    }
    before = &passage;
  }
  firsts_.push_back(std::ssize(branches_));
}

void PackedPassages::read(Index number, const Sample& sample) const {
  std::ranges::fill(sample.inputs, 0);
  std::ranges::fill(sample.positions, 0);
  std::ranges::fill(sample.targets, kNoTarget);
  std::int32_t tokens = 0;
  Index targets = 0;
  for (Index branch = firsts_[number]; branch < firsts_[number + 1]; ++branch) {
    const Passage& passage = passages_[branches_[branch].passage];
    for (Index position = branches_[branch].shared; position < passage.length(); ++position) {
      sample.inputs[tokens] = passage[position];
      sample.positions[tokens++] = static_cast<std::int32_t>(position);
    }
    // From its last token up the tree. Where that branches, one token predicts several targets.
    std::int32_t token = tokens - 1;
    for (Index at = std::ssize(passage.continuation) - 1, position = passage.length() - 1; at >= 0;
         --at, --position) {
      while (sample.positions[token] != position) --token;
      if (!passage.is_scored.empty() && !passage.is_scored[at]) continue;
      sample.targets[targets] = passage.continuation[at];
      sample.token_of_target[targets++] = token;
    }
  }
  mark_trees(sample);
}

std::vector<double> PackedPassages::log_probabilities(std::span<const float> losses) const {
  std::vector<double> sums(passages_.size());
  auto first = losses.begin();
  for (const Branch& branch : branches_) {
    const auto end = first + passages_[branch.passage].targets();
    sums[branch.passage] = -std::accumulate(first, end, 0.0);
    first = end;
  }
  return sums;
}

}  // namespace lockstep::data
