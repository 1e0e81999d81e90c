#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/index.hpp"

// Where a run stands in its data, and which data that is. Checkpoints hold it, so that a run with another
// blend, batch, seed or sequence goes on with the samples that it has not had.
namespace lockstep::data {

// From the dataset's sample `from` on, what is left of each epoch comes in an order that `seed` decides.
struct Reshuffle {
  Index from = 0;
  Index seed = 0;

  bool operator==(const Reshuffle&) const = default;
};

// The place, in a dataset's first order, of its sample `number`.
Index reshuffled(Index number, Index epoch_samples, std::span<const Reshuffle> reshuffles);

// What a dataset has given of one epoch at a model.sequence that the run no longer has.
struct EarlierSamples {
  Index sequence = 0;
  Index epoch = 0;  // the samples that it held
  Index begin = 0;  // the numbers of those that it gave
  Index end = 0;
  std::vector<Reshuffle> reshuffles;

  bool operator==(const EarlierSamples&) const = default;
};

// Tells a dataset from any other.
struct Identity {
  std::string content;  // Content::text()
  std::string index;    // a checksum of the entries' lengths; empty where no sample depends on them

  bool operator==(const Identity&) const = default;
};

// One dataset that a run trains on, or has trained on.
struct DatasetPosition {
  std::string prefix;  // when it was last used; for people only
  Identity identity;
  double weight = 1;
  Index samples = 0;  // that it has given
  Index epoch = 0;    // the samples that it holds
  std::string cut;    // which of its tokens they are made of, and how
  // Its order: Position::seed's for this place in a blend, or for -1 if it began alone; in the megatron
  // order, made for `ordered` samples, which is 0 until it is.
  Index place = -1;
  Index ordered = 0;
  std::vector<Reshuffle> reshuffles;
  // Where model.sequence has changed within an epoch, the samples from `rest_begin` to that epoch's end are
  // made of what the `earlier` ones have left.
  Index sequence = 0;
  std::vector<EarlierSamples> earlier;
  Index rest_begin = 0;
  Index rest_end = 0;

  bool operator==(const DatasetPosition&) const = default;
};

struct Position {
  Index samples = 0;      // of the run
  Index blend_start = 0;  // the run's sample from which these parts and weights have held
  Index seed = 0;         // with which the run began
  std::vector<DatasetPosition> blend;
  std::vector<DatasetPosition> dropped;
  // The identities and shares of the held-out datasets; empty where those are the blend's.
  std::string validation, test;
  Index end_of_document = -1;  // the id, where samples depend on it
  // The contents of datasets without PREFIX.sums, by their files' sizes and times, so that each is read once.
  std::map<std::string, std::string> scanned;

  Index epoch() const;          // the samples that the blend's parts hold
  Index blend_samples() const;  // and those that they have given
  // Of the identities and shares.
  std::string fingerprint() const;

  bool operator==(const Position&) const = default;
};

// The identities and shares of a blend, as one word. A lone dataset's is its identity.
std::string fingerprint_of(const std::vector<DatasetPosition>& blend);

struct Continuation {
  Position position;
  std::vector<std::string> recut;    // the prefixes of datasets whose samples are no longer the same ones
  std::vector<std::string> resized;  // and of those whose samples differ only by model.sequence
};

// How a run at `past` goes on with the data of `fresh`, the position at which a new run would begin. Each
// dataset is known by its content, and goes on where it was.
Continuation continue_at(const Position& past, const Position& fresh);

// Whether two blends have the same datasets, with the same shares, in the same order.
bool is_same_blend(const std::vector<DatasetPosition>& first, const std::vector<DatasetPosition>& second);

}  // namespace lockstep::data
