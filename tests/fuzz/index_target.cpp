// Links: src/data/tokens/dataset.cpp src/data/tokens/index_file.cpp src/data/tokens/manifest.cpp
// Links: src/data/tokens/megatron_order.cpp src/data/tokens/packing.cpp src/data/mapped_file.cpp
// Links: src/data/samples.cpp src/core/*.cpp src/text/json.cpp
// Links: src/data/tokens/checksums.cpp src/text/encoding.cpp src/text/json_cursor.cpp src/text/unicode.cpp
// Links: -licuuc -lz
// Links: tests/support/dataset_files.cpp tests/support/scratch.cpp
#include <filesystem>
#include <fstream>

#include "data/tokens/megatron_order.hpp"
#include "data/tokens/packing.hpp"
#include "fuzz/target.hpp"
#include "support/dataset_files.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {
namespace {

constexpr Index kSequence = 5;
constexpr Index kVocabulary = 2;

std::vector<std::string> seeds() {
  return {index_of(8, 2, {3, 0, 12, 1, 5, 4}), index_of(4, 4, {9, 2, 2}) + "\1\1\1", index_of(1, 1, {})};
}

// The index lies beside 4096 bytes of zeros, so that a read beyond them leaves their page.
std::string dataset_with(std::string_view index) {
  static const Scratch scratch;
  static const std::string bin = scratch.write("data.bin", std::string(4096, '\0'));
  std::filesystem::remove(scratch / "data.mask");
  std::filesystem::remove(scratch / "data.idx");  // quicker than truncating it
  scratch.write("data.idx", index);
  return scratch / "data";
}

void read_some(const data::Samples& samples) {
  for (Index number = 0; number < samples.count(); number += 1 + samples.count() / 16) {
    const OwnedSample sample(samples, number, kSequence);
    require(sample.inputs == IdList(kSequence, 0), "a sample is filled from the dataset's tokens");
  }
}

// Training comes first, since it verifies only the entries of its split.
void read(std::string_view bytes) {
  const std::string prefix = dataset_with(bytes);
  data::Reader reader{std::make_shared<const data::Dataset>(prefix), kSequence, kVocabulary};
  const auto bounds = data::split_entries(reader.dataset->index().entries(), {1, 1, 1});
  const Range entries{bounds[1], bounds[2]};
  if (!reader.dataset->index().tokens_of(entries).empty())
    read_some(data::MegatronSamples(reader, entries, 4, 1234, data::unshared_index));

  std::ofstream(prefix + ".mask") << std::string(reader.dataset->tokens(), '\1');
  reader.dataset = std::make_shared<const data::Dataset>(prefix);
  read_some(data::PackedExamples(reader, entries, data::unshared_index));
  reader.dataset->index().verify();
}

const FuzzTarget kTarget("index", seeds, read);

}  // namespace
}  // namespace lockstep::testing
