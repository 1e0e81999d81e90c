#include "data/tokens/rest_of_epoch.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "data/tokens/packing.hpp"

namespace lockstep::data {
namespace {

// Calls visit(sample) for each that `earlier` has given. The first of an epoch came in the usual order, and
// the others as `in_rest` numbers them.
template <class InRest, class Visit>
void replay(const DatasetPosition& position, const EarlierSamples& earlier, RandomKey key, InRest in_rest,
            Visit visit) {
  const bool is_first = &earlier == &position.earlier.front();
  for (Index given = earlier.begin; given < earlier.end; ++given) {
    const Index number = reshuffled(given, earlier.epoch, earlier.reshuffles);
    visit(is_first ? Epochs::shuffled(number, earlier.epoch, key) : in_rest(number - earlier.begin));
  }
}

RandomKey key_of_rest(RandomKey key, Index sequence) { return key.at("rest").at(sequence); }

struct GivenWindows {
  Index sequence;
  std::vector<bool> flags;
};

// All `count` windows of `sequence` tokens, by how many of those have been given, and else at random.
std::vector<Index> least_given_first(const std::vector<GivenWindows>& given, Index sequence, Index count,
                                     RandomKey key) {
  std::vector<std::int32_t> overlap(count);
  for (const auto& [length, flags] : given) {
    for (Index old = 0; old < std::ssize(flags); ++old) {
      if (!flags[old]) continue;
      const Range tokens{old * length, std::min((old + 1) * length, count * sequence)};
      for (Index w = tokens.begin / sequence; w * sequence < tokens.end; ++w) {
        overlap[w] += static_cast<std::int32_t>(std::min(tokens.end, (w + 1) * sequence) -
                                                std::max(tokens.begin, w * sequence));
      }
    }
  }
  std::vector<Index> windows(count);
  for (Index at = 0; at < count; ++at) windows[at] = Epochs::shuffled(at, count, key_of_rest(key, sequence));
  std::ranges::stable_sort(windows, {}, [&](Index window) { return overlap[window]; });
  return windows;
}

std::vector<Index> order_windows(const DatasetPosition& position, RandomKey key) {
  std::vector<GivenWindows> given;
  for (const EarlierSamples& earlier : position.earlier) {
    std::vector<Index> order;
    if (!given.empty()) order = least_given_first(given, earlier.sequence, earlier.epoch, key);
    std::vector<bool> flags(earlier.epoch);
    replay(
        position, earlier, key, [&](Index number) { return order[number]; },
        [&](Index window) { flags[window] = true; });
    given.push_back({earlier.sequence, std::move(flags)});
  }
  return least_given_first(given, position.sequence, position.epoch, key);
}

class RestOfWindows final : public Samples {
 public:
  RestOfWindows(Windows windows, const DatasetPosition& position, RandomKey key, const IndexMemory& memory)
      : windows_(std::move(windows)),
        count_(position.rest_end - position.rest_begin),
        order_(memory(count_ * Index{sizeof(Index)}, [&](std::byte* bytes) {
          std::copy_n(order_windows(position, key).begin(), count_, reinterpret_cast<Index*>(bytes));
        })) {}

  Index count() const override { return count_; }
  void read(Index number, const Sample& sample) const override {
    windows_.read(reinterpret_cast<const Index*>(order_.get())[number], sample);
  }

 private:
  Windows windows_;
  Index count_;
  std::shared_ptr<const std::byte> order_;
};

std::unique_ptr<Samples> pack_rest(const Reader& reader, const Part& part, const DatasetPosition& position,
                                   RandomKey key, const IndexMemory& memory) {
  std::vector<bool> given(part.entries.size());
  for (const EarlierSamples& earlier : position.earlier) {
    Reader then = reader;
    then.sequence = earlier.sequence;
    const PackedExamples packed(then, part.entries, unshared_index, given);
    replay(
        position, earlier, key,
        [&](Index number) {
          return Epochs::shuffled(number, packed.count(), key_of_rest(key, then.sequence));
        },
        [&](Index sample) { packed.mark_examples(sample, given); });
  }
  return std::make_unique<PackedExamples>(reader, part.entries, memory, given);
}

}  // namespace

std::unique_ptr<Samples> open_rest_of_epoch(const Reader& reader, const Part& part,
                                            const DatasetPosition& position, RandomKey key,
                                            const IndexMemory& memory) {
  if (!reader.dataset->has_mask())
    return std::make_unique<RestOfWindows>(Windows(reader, part.tokens), position, key, memory);
  return std::make_unique<Epochs>(pack_rest(reader, part, position, key, memory),
                                  key_of_rest(key, reader.sequence));
}

Index count_rest_of_examples(const Reader& reader, const Part& part, const DatasetPosition& position,
                             RandomKey key) {
  return pack_rest(reader, part, position, key, unshared_index)->count();
}

}  // namespace lockstep::data
