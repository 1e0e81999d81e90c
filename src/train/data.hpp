#pragma once

#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "data/order.hpp"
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
  std::vector<std::string> notes;  // for the log
};

// Collective: one rank counts for all.
data::Census take_census(const comm::Communicator& ranks, const data::Corpus& corpus, data::Split split,
                         Index sequence);

// Opens a run's data in two stages, since the megatron order depends on the checkpoint, and what can be
// refused should be refused before the run directory is touched.
class DataSurvey {
 public:
  // Collective. Throws SettingError if the run cannot use the data, and warns of what it will leave out.
  DataSurvey(const comm::Communicator& ranks, const Job& job, const data::Corpus& corpus, const Log& log);

  // The lines of the opening log.
  std::string describe() const;

  // Collective; builds each index once on `node`, and throws SettingError before they would exceed
  // `spare_bytes` there. Records in `position` how many samples the order is made for: what `saved` says, if
  // it says.
  Data open(const comm::Communicator& node, Index spare_bytes, const store::CheckpointHeader& saved,
            store::CheckpointHeader& position) const;

 private:
  void check_training() const;
  bool can_evaluate(const comm::Communicator& ranks, data::Split split) const;
  void warn_of_long_examples(const data::Packing& packing, std::string_view purpose) const;
  Index reserve_index(const comm::Communicator& node, Index bytes, Index spare) const;

  const comm::Communicator& ranks_;
  const Job& job_;
  const data::Corpus& corpus_;
  const Log& log_;
  data::Census training_;
  bool validates_ = false;
  bool tests_ = false;
};

}  // namespace lockstep::train
