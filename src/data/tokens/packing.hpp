#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "data/samples.hpp"
#include "data/tokens/reader.hpp"

// Instruction data: each entry is an example, and goes into one sample or none. An example of n tokens takes
// n - 1 positions, since nothing is predicted from its last. Both entries of a pair make one example here.
namespace lockstep::data {

struct Packing {
  Index samples = 0;
  Index examples = 0;   // those that are packed
  Index positions = 0;  // that they take
  Index too_long = 0;   // examples that are left out
  Index cut = 0;        // examples whose end is left out
  Index longest = 0;    // of them all: its positions, and one more
};

// What PackedExamples would hold. Reads the entries' lengths; throws InputError if they are damaged.
Packing plan_packing(const Dataset& dataset, Range entries, Index sequence, bool cuts_long_examples = false);

// Examples packed by best fit, the longest first, which depends on nothing but their lengths. None sees
// another, each counts its positions from 0, and only the tokens that the loss mask marks are targets.
class PackedExamples final : public Samples {
 public:
  // `left_out` has a flag for each example, or is empty.
  PackedExamples(Reader reader, Range entries, const IndexMemory& memory,
                 const std::vector<bool>& left_out = {});

  Index count() const override { return links_[0]; }
  void read(Index number, const Sample& sample) const override;
  // Sets the flags of the examples in a sample.
  void mark_examples(Index number, std::vector<bool>& flags) const;

 private:
  Reader reader_;
  Range entries_;
  std::shared_ptr<const std::byte> index_;
  // The number of samples; then each example's successor in its sample; then each sample's first example.
  const std::uint32_t* links_;
};

}  // namespace lockstep::data
