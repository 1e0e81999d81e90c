#pragma once

#include "core/log.hpp"
#include "data/tokens/order.hpp"
#include "train/data.hpp"

namespace lockstep::train {

// The token datasets of a run.
class TextSource final : public DataSource {
 public:
  // Throws SettingError if the run cannot use the data.
  TextSource(const comm::Communicator& ranks, const Job& job, data::Corpus corpus, const Log& log);

  std::string tokenizer_json() const override { return corpus_.tokenizer_json(); }
  data::Position first_position(const std::map<std::string, std::string>& scanned) const override;
  data::Continuation continue_at(const data::Position& past, const data::Position& fresh) const override;
  Data open(const TrainSettings& train, const comm::Communicator& node, Index spare_bytes,
            store::CheckpointHeader& header) const override;

 private:
  const std::vector<data::Counts>& counts(data::Split split) const {
    return counts_[static_cast<int>(split)];
  }
  const data::Part& first_empty_part(data::Split split) const;
  void check_objective() const;
  void check_training() const;
  void survey_held_out(data::Split split);
  void check_long_examples(const store::CheckpointHeader& header) const;
  bool holds(data::Split split, Index samples) const;
  std::string describe(const data::Position& end) const;
  data::Sampling sampling(data::Split split, Index seed, Index requested, Index horizon) const;
  Index reserve_index(const comm::Communicator& node, Index bytes, Index spare) const;

  const comm::Communicator& ranks_;
  const Job& job_;
  data::Corpus corpus_;
  const Log& log_;
  // For each split, of each part; none for a split that the run does not use.
  std::array<std::vector<data::Counts>, 3> counts_;
};

}  // namespace lockstep::train
