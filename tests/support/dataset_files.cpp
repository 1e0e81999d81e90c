#include "support/dataset_files.hpp"

#include <filesystem>
#include <fstream>
#include <utility>

#include "data/tokens/identify.hpp"

namespace lockstep::testing {

std::string index_of(char type, Index width, const std::vector<std::int32_t>& lengths) {
  const Index entries = std::ssize(lengths);
  std::string index =
      std::string("MMIDIDX\0\0", 9) + bytes_of(Index{1}) + type + bytes_of(entries) + bytes_of(entries + 1);
  for (const std::int32_t length : lengths) index += bytes_of(length);
  Index offset = 0;
  for (const std::int32_t length : lengths) index += bytes_of(std::exchange(offset, offset + length * width));
  for (Index boundary = 0; boundary <= entries; ++boundary) index += bytes_of(boundary);
  return index;
}

std::string write_entries(const std::string& prefix, const std::vector<IdList>& entries, bool masked) {
  std::string bin;
  std::string mask;
  std::vector<std::int32_t> lengths;
  for (const IdList& entry : entries) {
    lengths.push_back(static_cast<std::int32_t>(entry.size()));
    for (const std::int32_t id : entry) {
      bin += bytes_of(static_cast<std::uint16_t>(id));
      mask += static_cast<char>(id % 2);
    }
  }
  std::ofstream(prefix + ".bin", std::ios::binary) << bin;
  std::ofstream(prefix + ".idx", std::ios::binary) << index_of(8, 2, lengths);
  std::filesystem::remove(prefix + ".mask");
  if (masked) std::ofstream(prefix + ".mask", std::ios::binary) << mask;
  return prefix;
}

std::string fingerprint_of(const data::Corpus& corpus) {
  const comm::Communicator alone = comm::Communicator::self();
  return first_position(alone, corpus, count_samples(alone, corpus, data::Split::train, 1), 1, 0, {},
                        Log(false))
      .fingerprint();
}

OwnedSample::OwnedSample(const data::Samples& samples, Index number, Index sequence)
    : inputs(sequence, -7), targets(inputs), positions(inputs), first_visible(inputs) {
  samples.read(number, {inputs, targets, positions, first_visible});
}

IdList OwnedSample::window() const {
  IdList ids = inputs;
  ids.push_back(targets.back());
  return ids;
}

}  // namespace lockstep::testing
