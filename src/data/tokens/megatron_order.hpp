#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>

#include "data/samples.hpp"
#include "data/tokens/reader.hpp"

namespace lockstep::data {

// Where Megatron cuts `count` entries for training, validation and test.
std::array<Index, 4> split_entries(Index count, const std::array<double, 3>& shares);

// Megatron-DeepSpeed's GPTDataset, bit for bit. The entries are repeated for as many epochs as the requested
// samples take, shuffled and joined; the result is cut into windows, and these are shuffled in turn.
//
// The index takes 4 bytes for each entry of each epoch, and 8 for each sample.
class MegatronSamples final : public Samples {
 public:
  // `entries` must hold a token, and `requested` be positive. Throws SettingError past 2^32 rows of either
  // kind, and InputError if the entries are damaged.
  MegatronSamples(Reader reader, Range entries, Index requested, std::uint32_t seed,
                  const IndexMemory& memory);

  // At least what was requested.
  Index count() const override { return count_; }
  void read(Index number, const Sample& sample) const override;

 private:
  // A token's place in the joined entries.
  struct Place {
    std::uint32_t visit;  // which of visits_
    std::uint32_t offset;
  };

  void build(std::span<Place> starts, std::span<std::uint32_t> visits, std::uint32_t seed) const;
  void find_starts(std::span<Place> starts, std::span<const std::uint32_t> visits) const;
  void read_from(Index visit, Index offset, std::span<std::int32_t> ids) const;

  Reader reader_;
  Range entries_;
  Index count_ = 0;
  Index early_count_ = 0;  // samples that are shuffled apart from, and before, the last epoch's; or 0
  bool last_epoch_apart_ = false;

  std::shared_ptr<const std::byte> index_;
  const Place* starts_ = nullptr;          // [samples], in their final order
  const std::uint32_t* visits_ = nullptr;  // [epochs * entries], counted from entries_.begin
};

}  // namespace lockstep::data
