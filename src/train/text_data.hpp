#pragma once

#include "core/log.hpp"
#include "data/order.hpp"
#include "train/data.hpp"

namespace lockstep::train {

// Collective: one rank counts for all.
data::Census take_census(const comm::Communicator& ranks, const data::Corpus& corpus, data::Split split,
                         Index sequence);

// The token datasets of a run.
class TextSurvey final : public DataSurvey {
 public:
  // Throws SettingError if the run cannot use the data, and warns of what it will leave out.
  TextSurvey(const comm::Communicator& ranks, const Job& job, data::Corpus corpus, const Log& log);

  std::string describe() const override;
  std::string fingerprint() const override { return corpus_.fingerprint(); }
  std::string tokenizer_json() const override { return corpus_.tokenizer_json(); }
  Data open(const comm::Communicator& node, Index spare_bytes, const store::CheckpointHeader& saved,
            store::CheckpointHeader& position) const override;

 private:
  void check_training() const;
  bool can_evaluate(const comm::Communicator& ranks, data::Split split) const;
  void warn_of_long_examples(const data::Packing& packing, std::string_view purpose) const;
  Index reserve_index(const comm::Communicator& node, Index bytes, Index spare) const;

  const comm::Communicator& ranks_;
  const Job& job_;
  data::Corpus corpus_;
  const Log& log_;
  data::Census training_;
  bool validates_ = false;
  bool tests_ = false;
};

}  // namespace lockstep::train
