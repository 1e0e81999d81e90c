// The data of a run whose model.sequence changes.
#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "data/tokens/identify.hpp"
#include "data/tokens/order.hpp"
#include "support/dataset_files.hpp"
#include "support/scratch.hpp"

namespace lockstep::data {
namespace {

using testing::IdList;

// A run's jobs, as far as the data goes.
class Jobs {
 public:
  explicit Jobs(const std::string& prefix) : corpus_({.path = prefix, .split = {1, 0, 0}}) {}

  // The inputs of that many samples, or of all that the epoch has left.
  std::vector<IdList> take(Index sequence, std::optional<Index> count, Index seed = 1) {
    const comm::Communicator alone = comm::Communicator::self();
    const Position fresh =
        first_position(alone, corpus_, count_samples(alone, corpus_, Split::train, sequence), sequence, seed,
                       {}, Log(false));
    position_ = position_.blend.empty() ? fresh : continue_at(position_, fresh).position;
    const Sampling sampling{sequence, 1 << 16, RandomKey(position_.seed)};
    count_examples_left(alone, corpus_, sampling, position_);
    const auto blend = open_samples(corpus_, Split::train, sampling, unshared_index, position_);
    const Index left = position_.epoch() - position_.blend_samples() % position_.epoch();
    std::vector<IdList> inputs(count.value_or(left));
    Index number = position_.samples;
    for (IdList& ids : inputs) ids = testing::OwnedSample(*blend, number++, sequence).inputs;
    position_ = blend->position_after(number);
    return inputs;
  }

  double epochs() const { return static_cast<double>(position_.blend_samples()) / position_.epoch(); }

 private:
  Corpus corpus_;
  Position position_;
};

TEST(RestOfEpoch, WindowsAreThoseThatTheEpochHasHadLeast) {
  constexpr int kTokens = 4800;
  const testing::Scratch scratch;
  IdList ids(kTokens + 1);
  std::iota(ids.begin(), ids.end(), 0);
  Jobs jobs(testing::write_entries(scratch / "text", {ids}));
  jobs.take(4, {});  // an earlier epoch does not count
  std::vector<int> times(kTokens);
  const auto add = [&](const std::vector<IdList>& samples) {
    for (const IdList& sample : samples) {
      for (const int id : sample) ++times.at(id);
    }
  };
  add(jobs.take(4, 100));
  add(jobs.take(4, 200, /*seed=*/2));

  for (const auto& [sequence, count] : {std::pair{10, 120}, {24, 100}}) {
    std::vector<int> overlaps(kTokens / sequence);
    for (int id = 0; id < kTokens; ++id) overlaps[id / sequence] += times[id];
    // In two jobs, of which the second finds the same order.
    std::vector<IdList> samples = jobs.take(sequence, 7);
    std::ranges::move(jobs.take(sequence, count - 7), std::back_inserter(samples));
    std::vector<int> taken;
    for (const IdList& sample : samples) {
      ASSERT_EQ(sample.back(), sample.front() + sequence - 1);
      taken.push_back(overlaps.at(sample.front() / sequence));
    }
    std::ranges::sort(overlaps);
    overlaps.resize(count);
    EXPECT_EQ(taken, overlaps);
    EXPECT_EQ(std::set(samples.begin(), samples.end()).size(), count);
    add(samples);
  }
  EXPECT_EQ(jobs.epochs(), 2);
  const std::vector<IdList> next = jobs.take(24, {});
  EXPECT_EQ(std::set(next.begin(), next.end()).size(), kTokens / 24);
}

TEST(RestOfEpoch, EachExampleComesOnceAlsoOneThatWasTooLong) {
  const testing::Scratch scratch;
  std::vector<IdList> examples;
  std::multiset<int> expected;
  for (int number = 0; number < 300; ++number) {
    examples.emplace_back(2 + number * 7 % 23, 2 * number + 1);
    expected.insert(examples.back().begin() + 1, examples.back().end());
  }
  Jobs jobs(testing::write_entries(scratch / "chats", examples, /*masked=*/true));
  std::multiset<int> inputs;
  for (const auto& [sequence, count, seed] : {std::tuple<Index, std::optional<Index>, Index>{16, 30, 1},
                                              {20, 11, 1},
                                              {20, 9, 2},
                                              {48, 5, 2},
                                              {48, {}, 2}}) {
    for (const IdList& sample : jobs.take(sequence, count, seed)) inputs.insert(sample.begin(), sample.end());
  }
  inputs.erase(0);  // padding
  EXPECT_EQ(inputs, expected);
  EXPECT_EQ(jobs.epochs(), 1);
}

}  // namespace
}  // namespace lockstep::data
