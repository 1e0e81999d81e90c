// The expected values are Megatron-DeepSpeed's own; see tests/data/megatron.
#include "data/tokens/megatron_order.hpp"

#include <fcntl.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.hpp"
#include "core/file.hpp"
#include "data/blend.hpp"
#include "data/tokens/numpy.hpp"
#include "data/tokens/order.hpp"
#include "engine/batches.hpp"
#include "input/values.hpp"
#include "support/dataset_files.hpp"
#include "support/scratch.hpp"
#include "train/text_data.hpp"

namespace lockstep::data {
namespace {

using nlohmann::json;
using testing::IdList;
using testing::OwnedSample;

const std::string kFolder = LOCKSTEP_SOURCE_DIR "/tests/data/megatron/";
constexpr Index kAnyId = 1 << 20;

json recorded(const std::string& name) { return json::parse(read_file(kFolder + name)); }

// zlib's, of the little-endian ids.
std::uint32_t crc32(const IdList& ids) {
  std::uint32_t crc = ~0U;
  for (const std::int32_t id : ids) {
    crc ^= static_cast<std::uint32_t>(id);
    for (int bit = 0; bit < 32; ++bit) crc = (crc >> 1) ^ (crc % 2 * 0xedb88320U);
  }
  return ~crc;
}

// Megatron ignores a fourth share, which a parameter file refuses.
std::array<double, 3> shares_of(std::string split) {
  if (std::ranges::count(split, ',') == 3) split.erase(split.rfind(','));
  return input::parse_split(split);
}

Source source_of(const std::vector<std::string>& words) {
  if (words.size() == 1) return kFolder + words.front();
  Source source;
  for (std::size_t at = 0; at < words.size(); at += 2) {
    source.weights.push_back(std::stod(words[at]));
    source.prefixes.push_back(kFolder + words[at + 1]);
  }
  return source;
}

void expect_samples(const Samples& samples, const json& expected, Index sequence) {
  const auto window = [&](Index number) { return OwnedSample(samples, number, sequence).window(); };
  ASSERT_EQ(samples.count(), expected["length"]);
  Index number = 0;
  for (const json& first : expected["first_samples"]) EXPECT_EQ(window(number++), first.get<IdList>());
  if (expected.contains("last_sample")) {
    EXPECT_EQ(window(samples.count() - 1), expected["last_sample"].get<IdList>());
  }
  IdList joined;
  for (number = 0; number < expected["crc32_count"]; ++number)
    std::ranges::copy(window(number), std::back_inserter(joined));
  EXPECT_EQ(crc32(joined), expected["crc32"]);
}

TEST(MegatronOrder, GivesUpstreamsSamples) {
  const json cases = recorded("samples.json")["cases"];
  ASSERT_EQ(cases.size(), 8);
  for (const json& each : cases) {
    const Corpus corpus(
        {.path = source_of(each["data_path"]), .split = shares_of(each["split"]), .order = Order::megatron});
    const std::array names = {"train", "valid", "test"};
    for (const Split split : {Split::train, Split::validation, Split::test}) {
      const auto which = static_cast<std::size_t>(split);
      const json& expected = each[names[which]];
      SCOPED_TRACE(each["name"].get<std::string>() + " " + names[which]);
      EXPECT_EQ(
          total_of(count_samples(comm::Communicator::self(), corpus, split, each["seq_length"])).empty_parts,
          expected.is_null() ? 1 : 0);
      if (expected.is_null()) continue;
      const Sampling sampling{each["seq_length"], kAnyId, RandomKey(), each["seed"],
                              each["num_samples"][which]};
      expect_samples(*open_samples(corpus, split, sampling), expected, sampling.sequence);
    }
  }
}

// 8 bytes for each of 9 samples, and 4 for the one entry.
TEST(MegatronOrder, AnIndexThatDoesNotFitBesideTheModelIsRefused) {
  const testing::Scratch scratch;
  Job job;
  job.data = {.path = testing::write_entries(scratch / "text", {IdList(37, 1)}),
              .split = {1, 0, 0},
              .order = Order::megatron};
  job.model.sequence = 4;
  job.train.steps = job.train.global_batch = 3;
  job.train.eval_every = 0;
  const Corpus corpus(job.data);
  const Log log(false);
  const comm::Communicator alone = comm::Communicator::self();
  const train::TextSource source(alone, job, /*phase=*/0, corpus, log);
  store::CheckpointHeader position{.history = {.data = source.first_position({})}};
  EXPECT_TRUE(source.open(job, alone, 76, position).training);
  EXPECT_THAT([&] { source.open(job, alone, 75, position); },
              ::testing::ThrowsMessage<SettingError>(::testing::HasSubstr("--data.order=stream")));
}

// A split's entries, written as a dataset of their own, must give that split's samples.
TEST(MegatronOrder, TakesWholeDatasetsForTheSplits) {
  const json recording = recorded("samples.json")["cases"][1];
  const Dataset whole(kFolder + "docs_u16");
  const testing::Scratch scratch;
  Settings settings{.order = Order::megatron};
  const std::array names = {"train", "valid", "test"};
  for (std::size_t which = 0; which < names.size(); ++which) {
    std::vector<IdList> entries;
    const std::vector<Index> range = recording[names[which]]["entry_range"];
    for (Index entry = range[0]; entry < range[1]; ++entry)
      whole.read(whole.index().tokens_of(entry).begin, entries.emplace_back(whole.index().length(entry)),
                 kAnyId);
    settings.split_paths[which] = testing::write_entries(scratch / names[which], entries);
  }
  const Corpus corpus(settings);
  for (std::size_t which = 0; which < names.size(); ++which) {
    const Sampling sampling{16, kAnyId, RandomKey(), recording["seed"], recording["num_samples"][which]};
    expect_samples(*open_samples(corpus, static_cast<Split>(which), sampling), recording[names[which]], 16);
  }
}

TEST(MegatronOrder, ShufflesAsNumpyDoes) {
  const json cases = recorded("indexing.json")["shuffle"];
  for (const json& each : cases) {
    std::mt19937 random(each["seed"].get<std::uint32_t>());
    std::mt19937 raw = random;
    for (const json& output : each["raw_u32_head"]) EXPECT_EQ(raw(), output);
    for (const std::string which : {"first", "second"}) {
      IdList items(each["n"].get<std::size_t>());
      std::iota(items.begin(), items.end(), 0);
      numpy::shuffle(std::span(items), random);
      EXPECT_EQ(crc32(items), each[which + "_crc32"]) << each["n"];
      items.resize(each[which + "_head"].size());
      EXPECT_EQ(items, each[which + "_head"].get<IdList>());
    }
  }
}

// numpy.sum(1 / numpy.arange(1, count + 1)).hex(); a sum in order differs from each but the first.
TEST(MegatronOrder, SumsWeightsAsNumpyDoes) {
  for (const auto& [count, sum] : {std::pair{7, 0x1.4be2be2be2be2p+1},
                                   {24, 0x1.e35298fa41edcp+1},
                                   {61, 0x1.2c8f964645213p+2},
                                   {246, 0x1.8569bb497b24cp+2}}) {
    std::vector<double> values;
    for (int value = 1; value <= count; ++value) values.push_back(1.0 / value);
    EXPECT_EQ(numpy::sum(values), sum) << count;
  }
}

TEST(MegatronOrder, SplitsAsUpstreamDoes) {
  const json cases = recorded("indexing.json")["split"];
  for (const json& each : cases) {
    EXPECT_THAT(split_entries(each["entries"], shares_of(each["split"])),
                ::testing::ElementsAreArray(each["bounds"].get<std::vector<Index>>()));
  }
}

TEST(MegatronOrder, DealsSamplesToRanksAsUpstreamDoes) {
  const json cases = recorded("indexing.json")["sampler"];
  for (const json& each : cases) {
    const Index size = each["micro_batch"];
    const plan::BatchPlan batch_plan{.ranks = each["data_parallel"]};
    for (Index rank = 0; rank < batch_plan.ranks; ++rank) {
      Index round = 0;
      for (const json& micro_batch : each["by_rank"][rank]) {
        std::vector<Index> samples(size);
        std::iota(samples.begin(), samples.end(),
                  each["consumed"].get<Index>() + batch_plan.micro_batch_of(round++, rank) * size);
        EXPECT_EQ(samples, micro_batch.get<std::vector<Index>>());
      }
    }
  }
}

TEST(MegatronOrder, ReadsEntriesAsUpstreamDoes) {
  const json datasets = recorded("datasets.json");
  for (const auto& [name, expected] : datasets.items()) {
    SCOPED_TRACE(name);
    const Dataset dataset(kFolder + name);
    const IndexFile& index = dataset.index();
    const Index width = bytes_per_token(index.type());
    EXPECT_EQ(index.type(), expected["dtype"] == "uint16" ? TokenType::uint16 : TokenType::int32);
    EXPECT_EQ(index.entries(), expected["entries"]);
    EXPECT_EQ(index.documents() + 1, expected["boundaries"]);
    EXPECT_EQ(index.tokens(), expected["tokens_in_index"]);
    EXPECT_EQ(dataset.bin().size() / width, expected["tokens_in_bin"]);
    for (Index at = 0; at < std::ssize(expected["sizes_head"]); ++at) {
      EXPECT_EQ(index.length(at), expected["sizes_head"][at]);
      EXPECT_EQ(index.tokens_of(at).begin * width, expected["offsets_head"][at]);
      EXPECT_EQ(index.boundary(at), expected["boundaries_head"][at]);
    }
    for (const auto& [key, entry] : {std::pair{"entry_1", Index{1}}, {"last_entry", index.entries() - 1}}) {
      IdList ids(index.length(entry));
      dataset.read(index.tokens_of(entry).begin, ids, kAnyId);
      EXPECT_EQ(ids, expected[key].get<IdList>());
    }
    EXPECT_EQ(dataset.defect().value_or("").find("--append-eod") != std::string::npos,
              name == "shortidx_text_document");
  }
}

TEST(MegatronOrder, GoesOnPastItsEndWithTheSameSamplesInNewOrders) {
  const Corpus corpus({.path = kFolder + "docs_u16", .split = {1, 0, 0}, .order = Order::megatron});
  const auto samples = open_samples(corpus, Split::train, {500, kAnyId, RandomKey(1), 1234, 20});
  std::set<std::vector<IdList>> orders;
  std::set<std::multiset<IdList>> contents;
  for (const Index pass : {Index{0}, Index{1}, Index{1} << 33}) {
    std::vector<IdList> order;
    order.reserve(samples->count());
    for (Index at = 0; at < samples->count(); ++at)
      order.push_back(OwnedSample(*samples, pass * samples->count() + at, 500).window());
    contents.emplace(order.begin(), order.end());
    orders.insert(order);
  }
  EXPECT_EQ(orders.size(), 3);
  EXPECT_EQ(contents.size(), 1);
}

TEST(MegatronOrder, ABlendsPicksDoNotDependOnItsIndex) {
  const std::vector<double> weights = {0.31, 2, 0.7, 0.001};
  const Picker indexed = megatron_picker(weights, 5000, unshared_index);
  const Picker from_the_start = megatron_picker(weights, 0, unshared_index);
  for (const Index sample : {0, 1023, 1024, 1025, 2048, 4999, 5120, 9000}) {
    EXPECT_EQ(indexed.pick(sample).part, from_the_start.pick(sample).part);
    EXPECT_EQ(indexed.pick(sample).number, from_the_start.pick(sample).number);
  }
}

// A sparse file, in which only the tokens at the end of the last entry are not 0.
TEST(MegatronOrder, ReachesPastFourBillionTokensWithASmallIndex) {
  constexpr std::int32_t kLength = 2'000'000'000;
  constexpr Index kSequence = 100'000;
  const testing::Scratch scratch;
  scratch.write("large.idx", testing::index_of(8, 2, {kLength, kLength, kLength}));
  const std::vector<std::uint16_t> tail(3 * kSequence, 7);
  File(scratch / "large.bin", O_WRONLY | O_CREAT)
      .write_at(2 * (Index{3} * kLength - std::ssize(tail)), std::as_bytes(std::span(tail)));

  const Corpus corpus({.path = scratch / "large", .split = {1, 0, 0}, .order = Order::megatron});
  Index index_bytes = 0;
  const auto samples = open_samples(corpus, Split::train, {kSequence, 8, RandomKey(), 9, 1000},
                                    [&](Index bytes, const auto& build) {
                                      index_bytes += bytes;
                                      return unshared_index(bytes, build);
                                    });
  ASSERT_EQ(samples->count(), 59'999);
  EXPECT_EQ(index_bytes, 8 * 59'999 + 4 * 3);

  std::mt19937 random(9);
  IdList entries = {0, 1, 2};
  IdList windows(samples->count());
  std::iota(windows.begin(), windows.end(), 0);
  numpy::shuffle(std::span(entries), random);
  numpy::shuffle(std::span(windows), random);
  ASSERT_EQ(entries.back(), 2);  // so that the joined entries pass 2^32 tokens before these windows too
  const auto read = [&](int window) {
    return OwnedSample(*samples, std::ranges::find(windows, window) - windows.begin(), kSequence).window();
  };
  EXPECT_EQ(std::ranges::count(read(59'996), 7), 1);
  EXPECT_EQ(std::ranges::count(read(59'998), 7), kSequence + 1);

  EXPECT_THAT(
      [&] {
        open_samples(corpus, Split::train, {1, 8, RandomKey(), 9, 1000});
      },
      ::testing::ThrowsMessage<SettingError>(::testing::HasSubstr("use the stream order")));
}

}  // namespace
}  // namespace lockstep::data
