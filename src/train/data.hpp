#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "data/samples.hpp"
#include "store/checkpoint_header.hpp"
#include "train/batches.hpp"

namespace lockstep::train {

// The samples of a run. Destroying it is collective.
struct Data {
  ReadSample training;
  ReadSample validation;  // empty if the run does not validate
  ReadSample test;        // empty if it has no closing test
  // Whether each validation sees new samples, from CheckpointHeader::validation_samples on.
  bool validation_runs_on = false;
  // If it is given, each validation takes this many samples, and not train.eval_batches batches.
  std::optional<Index> validation_size;
  Index image_bytes = 0;           // which each node holds once
  std::vector<std::string> notes;  // for the log
};

// A run's data of any kind, in two stages: an order may depend on the checkpoint, and what can be refused
// should be refused before the run directory is touched. Making and destroying one are collective.
class DataSurvey {
 public:
  virtual ~DataSurvey() = default;

  // The lines of the opening log.
  virtual std::string describe() const = 0;
  // Tells a resumed run that its data has changed.
  virtual std::string fingerprint() const = 0;
  // For the checkpoints to carry; empty if there is none.
  virtual std::string tokenizer_json() const { return {}; }

  // Collective; builds each index once on `node`, and throws SettingError before they would exceed
  // `spare_bytes` there. Records in `position` how many samples the order is made for: what `saved` says, if
  // it says.
  virtual Data open(const comm::Communicator& node, Index spare_bytes, const store::CheckpointHeader& saved,
                    store::CheckpointHeader& position) const = 0;
};

inline ReadSample as_function(std::shared_ptr<const data::Samples> samples) {
  return std::bind_front(&data::Samples::read, std::move(samples));
}

}  // namespace lockstep::train
