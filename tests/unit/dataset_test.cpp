#include <fcntl.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "core/error.hpp"
#include "core/file.hpp"
#include "data/permutation.hpp"
#include "data/tokens/dataset.hpp"
#include "data/tokens/dataset_writer.hpp"
#include "data/tokens/identify.hpp"
#include "data/tokens/order.hpp"
#include "support/dataset_files.hpp"
#include "support/scratch.hpp"

namespace lockstep::data {
namespace {

using ::testing::AllOf;
using testing::bytes_of;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::IdList;
using testing::index_of;
using testing::OwnedSample;
using ::testing::ThrowsMessage;

const std::string kMegatron = LOCKSTEP_SOURCE_DIR "/tests/data/megatron/";

template <class... Parts>
auto is_refused(const Parts&... parts) {
  return ThrowsMessage<InputError>(AllOf(HasSubstr(parts)...));
}

IdList counting(int count) {
  IdList ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

IdList read(const Dataset& dataset, Index first, Index count, Index vocabulary = 1 << 20) {
  IdList ids(count);
  dataset.read(first, ids, vocabulary);
  return ids;
}

class Data : public ::testing::Test {
 protected:
  template <class Token>
  void write(char type, const IdList& ids) const {
    std::string bin;
    for (const std::int32_t id : ids) bin += bytes_of(static_cast<Token>(id));
    scratch.write("corpus.bin", bin);
    scratch.write("corpus.idx", index_of(type, sizeof(Token), {2, static_cast<int>(ids.size()) - 2}));
  }

  void write_prepared(const IdList& ids, Index longest_entry = DatasetWriter::kLongestEntry) const {
    DatasetWriter writer(prefix, *text::open_tokenizer("bytes"), longest_entry);
    writer.append(ids);
    writer.end_document();
    writer.commit();
  }

  void patch(const std::string& extension, Index offset, const std::string& bytes) const {
    File(prefix + extension, O_WRONLY).write_at(offset, std::as_bytes(std::span(bytes)));
  }

  Corpus open(std::array<double, 3> split = {1, 0, 0}) const {
    return Corpus({.path = prefix, .split = split});
  }

  testing::Scratch scratch;
  std::string prefix = scratch / "corpus";
};

TEST_F(Data, ReadsWhatMegatronWrote) {
  const Dataset sentences(kMegatron + "sentences_i32");
  EXPECT_EQ(sentences.tokens(), 3112);
  EXPECT_EQ(sentences.index().entries(), 197);
  EXPECT_EQ(sentences.index().documents(), 60);
  EXPECT_THAT(read(sentences, 13, 3), ElementsAre(105906, 91427, 151137));
  EXPECT_THAT(read(sentences, 3109, 3), ElementsAre(71390, 17567, 151643));
  EXPECT_THAT(describe_dataset(kMegatron + "sentences_i32.idx"), HasSubstr("3112 (int32"));

  const Dataset short_index(kMegatron + "shortidx_text_document");
  EXPECT_EQ(short_index.tokens(), 2353);
  EXPECT_THAT(read(short_index, 10, 3), ElementsAre(499, 392, 368));
  EXPECT_THAT(read(short_index, 2350, 3), ElementsAre(298, 263, 292));
  EXPECT_THAT(describe_dataset(kMegatron + "shortidx_text_document"), HasSubstr("the last 86 tokens"));
}

TEST_F(Data, ReadsEveryIntegerTypeToItsLargestId) {
  const auto check = [&]<class Token>(char type, Token largest) {
    write<Token>(type, {0, 1, static_cast<std::int32_t>(largest)});
    EXPECT_THAT(read(Dataset(prefix), 0, 3), ElementsAre(0, 1, largest)) << int{type};
    if (std::is_unsigned_v<Token>) return;
    write<Token>(type, {0, -5, 1});
    EXPECT_THAT([&] { describe_dataset(prefix); }, is_refused("corpus.bin: token 1", "id -5"));
  };
  check(1, std::uint8_t{255});
  check(2, std::int8_t{127});
  check(3, std::int16_t{32767});
  check(8, std::uint16_t{65535});
  check(4, std::int32_t{1000000});
  check(5, std::int64_t{1000000});

  patch(".bin", 8, bytes_of((Index{1} << 32) + 7));
  EXPECT_THAT([&] { describe_dataset(prefix); }, is_refused("token 1", "id 4294967303"));
}

TEST_F(Data, ReadsAMultimodalIndex) {
  write<std::uint16_t>(8, counting(5));
  scratch.write("corpus.idx", read_file(prefix + ".idx") + "\1\1");
  EXPECT_THAT(describe_dataset(prefix), HasSubstr("5 (uint16"));
}

TEST_F(Data, ReachesPastFourBillionTokens) {
  constexpr std::int32_t kLength = 2'000'000'000;
  constexpr Index kTokens = Index{3} * kLength;
  scratch.write("corpus.idx", index_of(8, 2, {kLength, kLength, kLength}));
  scratch.write("corpus.bin", "");
  patch(".bin", 2 * (kTokens - 3), std::string("\7\0\10\0\11\0", 6));

  const Corpus corpus = open({kTokens - 3, 0, 3});
  EXPECT_EQ(corpus.tokens(Split::train), kTokens - 3);
  EXPECT_THAT(OwnedSample(*open_samples(corpus, Split::test, {2, 10}), 0, 2).window(), ElementsAre(7, 8, 9));
  EXPECT_EQ(open_samples(corpus, Split::train, {1, 10})->count(), kTokens - 4);
}

TEST_F(Data, NamesWhatIsWrongWithAnIndex) {
  const std::vector<std::tuple<Index, std::string, std::string>> faults = {
      {0, "TNTIDX", "--dataset-impl mmap"},
      {0, "hello", "not a Megatron index"},
      {9, "\2", "version is 2"},
      {17, "\7", "floating-point"},
      {17, "\11", "token type is 9"},
      {18, "\3", "truncated"},
      {18, bytes_of(Index{1} << 62), "claims 4611686018427387904 entries"},
      {34, "\1", "entry 1 begins at byte 4"},
      {38, "\77", "corpus.bin has 10 bytes"},
      {66, "\3", "document 1 runs backwards"},
      {74, "\1", "cover entries 0 to 1"}};
  for (const auto& [offset, bytes, message] : faults) {
    write<std::uint16_t>(8, counting(5));
    patch(".idx", offset, bytes);
    EXPECT_THAT([&] { describe_dataset(prefix); }, is_refused("corpus.idx", message));
  }
}

TEST_F(Data, NamesWhatIsWrongWithThePath) {
  const auto opening = [](const std::string& path) {
    return [path] { Corpus({.path = path, .split = {1, 0, 0}}); };
  };
  EXPECT_THAT(opening(prefix), is_refused("data.path", "corpus.idx do not exist", "lockstep prepare"));
  write<std::uint16_t>(8, counting(5));
  EXPECT_THAT(opening(prefix + ".bin"), is_refused("data.path", "prefix, " + prefix));
  EXPECT_THAT(opening(kMegatron + "shortidx"), is_refused("data.path", "shortidx_text_document"));
  EXPECT_THAT(opening("0.7 web 0.3"), is_refused("data.path", "blend"));
  std::filesystem::remove(prefix + ".bin");
  EXPECT_THAT(opening(prefix), is_refused("data.path", "corpus.bin does not exist"));
}

// Whatever opens must be readable to its end; the sanitizers watch for the rest.
TEST_F(Data, MutatedFilesAreReadOrRefused) {
  write_prepared(counting(40), /*longest_entry=*/7);
  std::mt19937 random(1);
  for (const std::string name : {"corpus.idx", "corpus.json", "corpus.bin"}) {
    const std::string whole = read_file(scratch / name);
    int refused = 0;
    for (int trial = 0; trial < 300; ++trial) {
      std::string mutant = whole;
      for (int edit = 0; edit <= trial % 3; ++edit) {
        mutant[random() % mutant.size()] = static_cast<char>(trial % 2 == 0 ? random() : 0xff);
      }
      if (trial % 5 == 0) mutant.resize(random() % (whole.size() + 20));
      scratch.write(name, mutant);
      try {
        testing::fingerprint_of(open());
        describe_dataset(prefix);
        EXPECT_TRUE(name != "corpus.bin" || mutant.starts_with(whole));
      } catch (const InputError&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 200) << name;
    scratch.write(name, whole);
  }
}

TEST_F(Data, AChangedBlockIsRefusedWhenItIsReadAndNoSooner) {
  constexpr Index kTokens = 5 * kChecksumBlock / 2;
  const auto write_chat = [&] {
    DatasetWriter writer(prefix, *text::open_tokenizer("bytes"));
    for (const Index count : {Index{3}, kTokens - 3}) {
      writer.append(IdList(count, 1));
      writer.append_mask(std::vector<std::uint8_t>(count, 1));
    }
    writer.end_document(/*with_id=*/false);
    writer.commit();
  };
  write_chat();
  const Dataset whole(prefix);
  EXPECT_EQ(whole.recorded_content()->text(), scan_content(comm::Communicator::self(), whole).text());
  EXPECT_THAT(describe_dataset(prefix), HasSubstr("the checksums"));
  patch(".bin", 2 * kChecksumBlock, "\2");
  patch(".mask", kTokens - 1, std::string(1, '\0'));
  const Dataset dataset(prefix);
  EXPECT_THAT(read(dataset, kChecksumBlock - 2, 2), ElementsAre(1, 1));
  EXPECT_THAT([&] { read(dataset, kChecksumBlock - 2, 3); },
              is_refused("corpus.bin is damaged: bytes 16384 to 24576"));
  EXPECT_TRUE(dataset.is_predicted(2 * kChecksumBlock - 1));
  EXPECT_THAT([&] { dataset.is_predicted(2 * kChecksumBlock); }, is_refused("corpus.mask is damaged"));
}

TEST_F(Data, AMaskBesideAPreparedDatasetCounts) {
  write_prepared(counting(3));
  const std::string unmasked = testing::fingerprint_of(open());
  scratch.write("corpus.mask", std::string("\0\0\1\1", 4));
  EXPECT_TRUE(Dataset(prefix).has_mask());
  EXPECT_NE(testing::fingerprint_of(open()), unmasked);
}

TEST_F(Data, WritesMegatronsIndex) {
  write_prepared(counting(3));
  EXPECT_EQ(read_file(prefix + ".idx"), index_of(8, 2, {4}));
}

TEST_F(Data, ALongDocumentTakesSeveralEntries) {
  write_prepared(counting(8), /*longest_entry=*/4);
  const Dataset dataset(prefix);
  dataset.index().verify();
  EXPECT_EQ(dataset.index().entries(), 3);
  EXPECT_EQ(dataset.index().documents(), 1);
  EXPECT_THAT(read(dataset, 0, 9), ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 256));
}

TEST_F(Data, ASecondWriterIsRefusedAndHarmsNothing) {
  const auto tokenizer = text::open_tokenizer("bytes");
  DatasetWriter first(prefix, *tokenizer);
  first.append(counting(3));
  EXPECT_THAT([&] { write_prepared({9}); }, is_refused("another process", "corpus.bin.partial"));
  first.end_document();
  first.commit();
  EXPECT_THAT(read(Dataset(prefix), 0, 4), ElementsAre(0, 1, 2, 256));
}

TEST_F(Data, KnowsItsTokenizerFromTheManifestOrTheSetting) {
  write<std::uint16_t>(8, counting(5));
  scratch.write("corpus.json", "{\"text\": \"the source\"}\n{\"text\": \"of the dataset\"}\n");
  EXPECT_EQ(open().vocabulary(), std::nullopt);
  EXPECT_EQ(open().tokenizer_json(), "");
  Settings settings{.path = prefix, .split = {1, 0, 0}, .tokenizer = "bytes"};
  EXPECT_EQ(Corpus(settings).vocabulary(), 257);
  settings.tokenizer = "gpt2/";
  EXPECT_THAT([&] { Corpus{settings}; }, is_refused("data.tokenizer", "gpt2/"));

  write_prepared(counting(9));
  EXPECT_EQ(open().vocabulary(), 257);
  EXPECT_EQ(open().tokenizer_json(), R"({"type":"bytes"})");
  write<std::uint16_t>(8, counting(5));
  EXPECT_THAT([&] { open(); }, is_refused("corpus.json describes 10 tokens", "has 5"));
}

TEST_F(Data, TheFingerprintFollowsTheIdsAlone) {
  IdList ids = counting(1000);
  write<std::uint16_t>(8, ids);
  const std::string fingerprint = testing::fingerprint_of(open());
  EXPECT_EQ(fingerprint, "1000-89fa36b8510ebcef");
  write<std::int32_t>(4, ids);
  EXPECT_EQ(testing::fingerprint_of(open()), fingerprint);
  std::swap(ids[998], ids[999]);
  write<std::int32_t>(4, ids);
  EXPECT_NE(testing::fingerprint_of(open()), fingerprint);
}

TEST_F(Data, EachEpochVisitsEveryWindowOfItsSplitInANewOrder) {
  write<std::uint16_t>(8, counting(1000));
  const Corpus corpus = open({70, 30, 0});
  EXPECT_EQ(corpus.tokens(Split::train), 700);
  EXPECT_EQ(count_samples(comm::Communicator::self(), corpus, Split::test, 4).front().samples, 0);
  EXPECT_EQ(count_samples(comm::Communicator::self(), corpus, Split::validation, 300).front().samples, 0);

  const auto samples = open_samples(corpus, Split::validation, {4, 1000, RandomKey(1)});
  ASSERT_EQ(samples->count(), 74);
  std::set<IdList> orders;
  for (const Index epoch : {Index{0}, Index{1}, Index{1} << 40}) {
    IdList starts;
    for (Index sample = 0; sample < 74; ++sample) {
      const IdList window = OwnedSample(*samples, epoch * 74 + sample, 4).window();
      EXPECT_EQ(window.back(), window.front() + 4);
      starts.push_back(window.front());
    }
    EXPECT_TRUE(orders.insert(starts).second);
    std::ranges::sort(starts);
    for (int at = 0; at < 74; ++at) EXPECT_EQ(starts[at], 700 + 4 * at);
  }
}

TEST_F(Data, AnIdBeyondTheVocabularyIsAnError) {
  write<std::uint16_t>(8, {1, 2, 300});
  const auto samples = open_samples(open(), Split::train, {2, 300});
  EXPECT_THAT([&] { OwnedSample(*samples, 0, 2); },
              is_refused("corpus.bin: token 2", "id 300", "model.vocabulary", "301"));
}

// A run that an earlier release began must resume with the samples that it would have had.
TEST_F(Data, TheOrderIsPinned) {
  write<std::uint16_t>(8, counting(1001));
  const auto samples = open_samples(open(), Split::train, {1, 1001, RandomKey(1234)});
  IdList starts;
  for (const Index sample : {0, 1, 2, 999, 1000, 1001})
    starts.push_back(OwnedSample(*samples, sample, 1).inputs.front());
  EXPECT_THAT(starts, ElementsAre(320, 124, 868, 542, 639, 824));
  EXPECT_EQ(permute(5, 12, RandomKey(1234)), 10);
  EXPECT_EQ(permute(5, 1'000'000'000'000, RandomKey(1234)), 317311569028);
}

TEST(Permutation, IsOneForAnySizeAndKey) {
  std::mt19937 random(2);
  for (const int size : {1, 2, 3, 17, 255, 256, 257, 1023, 1024, 1025, 4097, 20011}) {
    const RandomKey key(random());
    IdList image;
    for (int position = 0; position < size; ++position) image.push_back(permute(position, size, key));
    std::ranges::sort(image);
    EXPECT_EQ(image, counting(size)) << size;
  }
}

TEST(Permutation, MakesAllOrdersEquallyLikely) {
  constexpr int kEach = 100;
  std::map<IdList, int> counts;
  for (int trial = 0; trial < 24 * kEach; ++trial) {
    IdList order = counting(4);
    for (std::int32_t& item : order) item = permute(item, 4, RandomKey(3).at(trial));
    ++counts[order];
  }
  ASSERT_EQ(counts.size(), 24);
  double chi_squared = 0;
  for (const auto& [order, count] : counts) chi_squared += (count - kEach) * (count - kEach) / double{kEach};
  EXPECT_LT(chi_squared, 49.7);  // the 99.9th percentile, at 23 degrees of freedom
}

}  // namespace
}  // namespace lockstep::data
