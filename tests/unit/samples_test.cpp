// Blends in the stream order, the ends of documents, and instruction data.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "core/error.hpp"
#include "core/file.hpp"
#include "data/blend.hpp"
#include "data/tokens/dataset.hpp"
#include "data/tokens/dataset_writer.hpp"
#include "data/tokens/manifest.hpp"
#include "data/tokens/order.hpp"
#include "support/dataset_files.hpp"
#include "support/scratch.hpp"

namespace lockstep::data {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::IdList;
using testing::OwnedSample;
using ::testing::ThrowsMessage;
using testing::write_entries;

constexpr Index kEveryId = 1 << 16;
constexpr const char* kGpt2 = LOCKSTEP_SOURCE_DIR "/tests/data/tokenizers/gpt2";

auto is_refused(const std::string& reason) { return ThrowsMessage<InputError>(HasSubstr(reason)); }

IdList counting(int first, int count) {
  IdList ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

Source blend(std::vector<std::string> prefixes, std::vector<double> weights) {
  Source source;
  source.prefixes = std::move(prefixes);
  source.weights = std::move(weights);
  return source;
}

std::unique_ptr<Samples> training(const Settings& settings, Index sequence) {
  return open_samples(Corpus(settings), Split::train, {sequence, kEveryId, RandomKey(1)});
}

TEST(StreamBlend, KeepsEveryPartNearItsShareAndSkipsNoSample) {
  std::mt19937 random(1);
  for (const int parts : {1, 2, 3, 7, 40}) {
    std::vector<double> weights;
    weights.reserve(parts);
    for (int part = 0; part < parts; ++part)
      weights.push_back(part == 2 ? 0 : std::exp(random() % 50 / 10.0));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    const double bound = std::ceil(std::log2(parts)) / 2 + 1e-9;
    const Picker pick_for = stream_picker(weights);
    std::vector<Index> used(parts);
    for (Index sample = 0; sample < 2000; ++sample) {
      const Pick pick = pick_for.pick(sample);
      ASSERT_EQ(pick_for.counts(sample), used);
      ASSERT_EQ(pick.number, used[pick.part]++);
      for (int part = 0; part < parts; ++part)
        ASSERT_NEAR(used[part], (sample + 1) * weights[part] / total, bound);
    }
  }
  const Pick late = stream_picker(std::array{1.0, 3.0}).pick(4'000'000'000'000'000'001);
  EXPECT_EQ(late.part, 0);
  EXPECT_EQ(late.number, 1'000'000'000'000'000'000);
}

TEST(StreamBlend, EachPartHasEpochsOfItsOwnInAPinnedOrder) {
  const testing::Scratch scratch;
  const std::string small = write_entries(scratch / "small", {counting(0, 6)});
  const std::string large = write_entries(scratch / "large", {counting(100, 101)});
  const auto samples = training({.path = blend({small, large}, {1, 3}), .split = {1, 0, 0}}, 1);
  IdList starts;
  for (Index number = 0; number < 40; ++number) starts.push_back(OwnedSample(*samples, number, 1).inputs[0]);
  for (int id = 0; id < 5; ++id) EXPECT_EQ(std::ranges::count(starts, id), 2);
  EXPECT_EQ(std::set(starts.begin(), starts.end()).size(), 5 + 30);
  starts.resize(6);
  EXPECT_THAT(starts, ElementsAre(137, 1, 190, 101, 156, 4));
}

TEST(StreamBlend, TheFingerprintCoversEveryPartAndShare) {
  const testing::Scratch scratch;
  const std::string a = write_entries(scratch / "a", {counting(0, 9)});
  const std::string b = write_entries(scratch / "b", {counting(1, 9)});
  const std::string masked = write_entries(scratch / "masked", {counting(0, 9)}, true);
  const auto of = [](const Source& source) {
    return testing::fingerprint_of(Corpus({.path = source, .split = {1, 0, 0}}));
  };
  const auto of_splits = [](std::array<Source, 3> paths) {
    return testing::fingerprint_of(Corpus({.split_paths = std::move(paths)}));
  };
  EXPECT_EQ(of(blend({a}, {2})), of(a));
  EXPECT_EQ(of_splits({a}), of(a));
  EXPECT_EQ(of(blend({a, b}, {1, 3})), of(blend({a, b}, {25, 75})));
  const std::set different = {of(a),
                              of(masked),
                              of(blend({a, b}, {1, 1})),
                              of(blend({b, a}, {1, 1})),
                              of(blend({a, a}, {1, 1})),
                              of(blend({a, b}, {1, 2})),
                              of_splits({a, a}),
                              of_splits({a, b}),
                              of_splits({a, {}, b})};
  EXPECT_EQ(different.size(), 9);
}

TEST(StreamBlend, AnEvaluationTakesEachPartsShareButNoSampleTwice) {
  const testing::Scratch scratch;
  const std::string small = write_entries(scratch / "small", {counting(0, 4)});
  const std::string large = write_entries(scratch / "large", {counting(100, 101)});
  const auto samples = open_distinct(Corpus({.path = blend({small, large}, {1, 1}), .split = {1, 0, 0}}),
                                     Split::train, {1, kEveryId, RandomKey(1)}, 20);
  ASSERT_EQ(samples->count(), 3 + 10);
  std::set<std::int32_t> starts;
  for (Index number = 0; number < 13; ++number) starts.insert(OwnedSample(*samples, number, 1).inputs[0]);
  EXPECT_EQ(starts.size(), 13);
}

std::string prepared(const std::string& prefix, const text::Tokenizer& tokenizer, bool masked = false) {
  write_entries(prefix, {counting(0, 9)}, masked);
  replace_file(prefix + ".json", to_json({.tokens = 9,
                                          .vocabulary = tokenizer.vocabulary(),
                                          .tokenizer = tokenizer.json(),
                                          .loss_mask = masked}));
  return prefix;
}

TEST(StreamBlend, PartsWithDifferentTokenizersAreRefused) {
  const testing::Scratch scratch;
  const std::string bytes = prepared(scratch / "a", *text::open_tokenizer("bytes"));
  const std::string bpe = prepared(scratch / "b", *text::open_tokenizer(kGpt2));
  EXPECT_EQ(Corpus({.path = blend({bytes, bytes}, {1, 1}), .split = {1, 0, 0}}).vocabulary(), 257);
  EXPECT_THAT(
      [&] {
        Corpus({.path = blend({bytes, bpe}, {1, 1}), .split = {1, 0, 0}});
      },
      is_refused("data.path mixes tokenizers"));
  EXPECT_THAT([&] { Corpus({.split_paths = {bpe, bytes}}); }, is_refused("data.valid_path mixes tokenizers"));

  Settings settings{.path = bytes, .split = {1, 0, 0}, .tokenizer = kGpt2};
  EXPECT_THAT(Corpus(settings).warnings(), ElementsAre(HasSubstr("but with bytes, which the run keeps")));
  settings.path = blend({bytes, write_entries(scratch / "bare", {{1, 2}})}, {1, 1});
  EXPECT_THAT([&] { Corpus{settings}; }, is_refused("bare other ids than"));
  settings.tokenizer = "bytes";
  EXPECT_THAT(Corpus(settings).warnings(), ElementsAre());
}

TEST(StreamBlend, KeepsTheChatsTemplateAndTheTextsEndInAnyOrder) {
  const testing::Scratch scratch;
  const auto base = text::open_tokenizer(kGpt2);
  for (const text::NamedFile& file : base->with_usual_chat_template()->hugging_face_files())
    scratch.write(file.name, file.content);
  scratch.write("tokenizer_config.json", fmt::format(R"({{"eos_token": "<end>", "added_tokens_decoder":
                                                         {{"{}": {{"content": "<end>"}}}}}})",
                                                     base->vocabulary()));
  const std::string text = prepared(scratch / "text", *base);
  for (const auto& tuned : {base->with_usual_chat_template(), text::open_tokenizer(scratch.path())}) {
    const std::string chat = prepared(scratch / "chat", *tuned, /*masked=*/true);
    for (const Source& source : {blend({text, chat}, {1, 1}), blend({chat, text}, {1, 1})}) {
      const Corpus corpus({.path = source, .split = {1, 0, 0}, .documents = {.mask_loss = true}});
      EXPECT_TRUE(corpus.tokenizer_json() == tuned->json());
      EXPECT_EQ(corpus.vocabulary(), tuned->vocabulary());
      EXPECT_EQ(corpus.documents().end_id, base->end_of_document());
    }
  }
}

TEST(EndOfDocument, MasksAndResetsAsMegatronDoesInBothOrders) {
  const testing::Scratch scratch;
  const std::string prefix = write_entries(scratch / "text", {{1, 2, 9, 3, 9, 9, 4, 5, 9}});
  for (const Order order : {Order::stream, Order::megatron}) {
    for (int rules = 0; rules < 8; ++rules) {
      const DocumentRules documents{(rules & 1) != 0, (rules & 2) != 0, (rules & 4) != 0, 9};
      const OwnedSample sample(
          *training({.path = prefix, .split = {1, 0, 0}, .order = order, .documents = documents}, 8), 0, 8);
      EXPECT_EQ(sample.inputs, IdList({1, 2, 9, 3, 9, 9, 4, 5}));
      EXPECT_EQ(sample.targets,
                documents.mask_loss ? IdList({2, 9, -1, 9, -1, -1, 5, 9}) : IdList({2, 9, 3, 9, 9, 4, 5, 9}));
      EXPECT_EQ(sample.positions,
                documents.reset_positions ? IdList({0, 1, 2, 0, 1, 0, 0, 1}) : counting(0, 8));
      EXPECT_EQ(sample.first_visible,
                documents.reset_attention ? IdList({0, 0, 0, 3, 3, 5, 6, 6}) : IdList(8, 0));
    }
  }
}

TEST(EndOfDocument, ComesFromTheTokenizerOrMustBeGiven) {
  const testing::Scratch scratch;
  Settings settings{.path = write_entries(scratch / "text", {{1, 2}}), .split = {1, 0, 0}};
  settings.documents.mask_loss = true;
  EXPECT_THAT([&] { Corpus{settings}; }, is_refused("data.end_of_document must be given"));
  settings.tokenizer = "bytes";
  EXPECT_EQ(Corpus(settings).documents().end_id, 256);
}

TEST(InstructionData, ExamplesArePackedWholeAndApart) {
  const testing::Scratch scratch;
  const std::string prefix =
      write_entries(scratch / "chat", {{2, 4, 5}, counting(20, 10), {10, 12, 13, 15, 16}, {}, {7}}, true);
  const auto samples = in_file_order(std::make_shared<Dataset>(prefix), 8, kEveryId);
  ASSERT_EQ(samples->count(), 1);
  const OwnedSample sample(*samples, 0, 8);
  EXPECT_THAT(sample.inputs, ElementsAre(2, 4, 10, 12, 13, 15, 0, 0));
  EXPECT_THAT(sample.targets, ElementsAre(-1, 5, -1, 13, 15, -1, -1, -1));
  EXPECT_THAT(sample.positions, ElementsAre(0, 1, 0, 1, 2, 3, 0, 0));
  EXPECT_THAT(sample.first_visible, ElementsAre(0, 0, 2, 2, 2, 2, 6, 7));

  const Corpus corpus({.path = prefix, .split = {1, 0, 0}});
  EXPECT_EQ(count_samples(comm::Communicator::self(), corpus, Split::train, 8).front().packing.too_long, 1);
  EXPECT_EQ(count_samples(comm::Communicator::self(), corpus, Split::train, 9).front().packing.too_long, 0);
}

TEST(InstructionData, AnEpochHoldsEachExampleOfItsSplitOnceWithLittleWaste) {
  constexpr Index kSequence = 256;
  std::mt19937 random(1);
  std::vector<IdList> examples;
  for (int example = 1; example <= 1000; ++example) examples.emplace_back(2 + random() % 150, example);
  const testing::Scratch scratch;
  const Corpus corpus({.path = write_entries(scratch / "chat", examples, true), .split = {9, 1, 0}});
  const Packing packing =
      count_samples(comm::Communicator::self(), corpus, Split::train, kSequence).front().packing;
  EXPECT_GT(packing.positions, 0.99 * packing.samples * kSequence);

  const auto samples = open_samples(corpus, Split::train, {kSequence, kEveryId, RandomKey(1)});
  ASSERT_EQ(samples->count(), packing.samples);
  std::set<IdList> orders;
  for (Index epoch = 0; epoch < 2; ++epoch) {
    IdList seen;
    for (Index at = 0; at < samples->count(); ++at) {
      const OwnedSample sample(*samples, epoch * samples->count() + at, kSequence);
      for (Index t = 0; t < kSequence; ++t) {
        const std::int32_t example = sample.inputs[t];
        if (example == 0 || sample.positions[t] > 0) continue;
        seen.push_back(example);
        EXPECT_EQ(std::ranges::count(sample.inputs, example), examples[example - 1].size() - 1);
      }
    }
    EXPECT_TRUE(orders.insert(seen).second);
    std::ranges::sort(seen);
    EXPECT_EQ(seen, counting(1, 900));
  }
}

TEST(InstructionData, TheMaskIsVerified) {
  const testing::Scratch scratch;
  const std::string prefix = write_entries(scratch / "chat", {{2, 3, 5}, {1, 2}}, true);
  EXPECT_THAT(describe_dataset(prefix + ".mask"),
              HasSubstr("2 tokens to predict in 2 examples, the longest of 3 tokens; nothing in 1 of them"));
  EXPECT_THAT(
      [&] {
        Corpus({.path = prefix, .split = {1, 0, 0}, .order = Order::megatron});
      },
      is_refused("--data.order=stream"));
  scratch.write("chat.mask", "\1\1\2\1\1");
  EXPECT_THAT([&] { describe_dataset(prefix); }, is_refused("chat.mask is damaged: byte 2 is 2"));
  scratch.write("chat.mask", "\1\1\1");
  EXPECT_THAT([&] { Dataset{prefix}; }, is_refused("chat.mask has 3 bytes"));
}

TEST(FileOrder, IsTheConsecutiveWholeWindows) {
  const testing::Scratch scratch;
  const auto dataset = std::make_shared<Dataset>(write_entries(scratch / "text", {{0, 1}, counting(2, 7)}));
  const auto samples = in_file_order(dataset, 3, kEveryId);
  ASSERT_EQ(samples->count(), 2);
  EXPECT_THAT(OwnedSample(*samples, 1, 3).window(), ElementsAre(3, 4, 5, 6));
}

}  // namespace
}  // namespace lockstep::data
