#pragma once

#include "core/log.hpp"
#include "data/tokens/order.hpp"
#include "train/data.hpp"

namespace lockstep::train {

// Those of all the job's phases. Throws SettingError.
data::Corpus open_corpus(const Job& job);

// Collective. Throws SettingError if some phase cannot use its data.
DataSources text_sources(const comm::Communicator& ranks, const Job& job, const data::Corpus& corpus,
                         const Log& log);

// The token datasets of one phase.
class TextSource final : public DataSource {
 public:
  // `job` is that phase's. Throws SettingError if it cannot use the data.
  TextSource(const comm::Communicator& ranks, Job job, Index phase, const data::Corpus& corpus,
             const Log& log);

  std::string tokenizer_json() const override { return corpus_.tokenizer_json(); }
  data::Position first_position(const std::map<std::string, std::string>& scanned) const override;
  data::Continuation continue_at(const data::Position& past, const data::Position& fresh) const override;
  void check_ahead() const override;
  Data open(const Job& job, const comm::Communicator& node, Index spare_bytes,
            store::CheckpointHeader& header) const override;

 private:
  const std::vector<data::Counts>& counts(data::Split split) const {
    return counts_[static_cast<int>(split)];
  }
  const data::Part& first_empty_part(data::Split split) const;
  void check_objective() const;
  void check_training() const;
  void survey_held_out(data::Split split, const Log& log);
  void check_long_examples(const std::function<bool(data::Split, std::size_t part)>& is_new,
                           const Log& log) const;
  void open_held_out(const Job& job, const data::IndexMemory& memory, store::CheckpointHeader& header,
                     Data& data) const;
  bool holds(data::Split split, Index samples) const;
  std::string describe(const data::Position& end) const;
  data::Sampling sampling(data::Split split, Index seed, Index requested, Index horizon) const;
  Index reserve_index(const comm::Communicator& node, Index bytes, Index spare) const;

  const comm::Communicator& ranks_;
  Job job_;
  Index phase_;
  data::Corpus corpus_;
  const Log& log_;
  // For each split, of each part; none for a split that the run does not use.
  std::array<std::vector<data::Counts>, 3> counts_;
};

}  // namespace lockstep::train
