#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "data/blend.hpp"
#include "engine/batches.hpp"
#include "plan/batch_sizes.hpp"
#include "store/checkpoint_header.hpp"

namespace lockstep::train {

inline bool is_multiple(Index step, Index period) { return period > 0 && step % period == 0; }

// The samples of a validation or a test.
struct HeldOut {
  engine::ReadSample read;  // empty if the run has none
  // Each evaluation takes this many, from 0 on. Without it each takes train.eval_batches batches as Megatron
  // does, and a validation sees new ones, from CheckpointHeader::validation_samples on.
  std::optional<Index> size;
  Index sequence = 1;  // of its samples, which may be shorter than a phase's
  std::vector<std::string> datasets;
  std::function<Index(Index number)> dataset_of;

  // Of an evaluation after the step that begins at sample `trained`. Megatron's grow with its batch.
  Range samples(const TrainSettings& train, Index trained, Index first) const {
    if (size) return {0, *size};
    return {first, first + train.drawn_batches() * plan::BatchSizes(train).after(trained)};
  }
};

// The samples of a run. Destroying it is collective.
struct Data {
  std::shared_ptr<const data::Blend> training;
  HeldOut validation, test;
  std::vector<HeldOut> watched;  // later phases' datasets, which have losses but no part in the validation's
  std::vector<data::PairSet> pairs;  // for DPO
  Index image_bytes = 0;             // which each node holds once
  std::string description;           // the lines of the opening log
  std::vector<std::string> notes;    // for the log
};

// The data of one phase of a run, of any kind, in two stages, since its order depends on the checkpoint.
// Making and destroying one, and these stages, are collective.
class DataSource {
 public:
  virtual ~DataSource() = default;

  // For the checkpoints to carry; empty if there is none.
  virtual std::string tokenizer_json() const { return {}; }

  // Where a new run would begin. `scanned` is that of an earlier job's position.
  virtual data::Position first_position(const std::map<std::string, std::string>& scanned) const = 0;
  // How a run at `past` goes on with the data of `fresh`, which is such a position.
  virtual data::Continuation continue_at(const data::Position& past, const data::Position& fresh) const {
    return data::continue_at(past, fresh);
  }
  // Before a run that will come to this phase. Throws SettingError if `open` then would.
  virtual void check_ahead() const {}
  // The samples from `header` on, in which it records what an order is made for. It builds each index once on
  // `node`, and throws SettingError before they would exceed `spare_bytes` there.
  virtual Data open(const Job& job, const comm::Communicator& node, Index spare_bytes,
                    store::CheckpointHeader& header) const = 0;
};

inline engine::ReadSample as_function(std::shared_ptr<const data::Samples> samples) {
  return std::bind_front(&data::Samples::read, std::move(samples));
}

inline HeldOut held_out(const std::shared_ptr<const data::Samples>& samples, std::optional<Index> size,
                        Index sequence, std::vector<std::string> datasets) {
  return {as_function(samples), size, sequence, std::move(datasets),
          std::bind_front(&data::Samples::part_of, samples)};
}

// For each phase.
using DataSources = std::vector<std::shared_ptr<const DataSource>>;

}  // namespace lockstep::train
