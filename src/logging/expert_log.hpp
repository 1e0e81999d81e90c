#pragma once

#include "logging/observer.hpp"

namespace lockstep::logging {

// experts.csv: a row for each layer with experts, at the first step and every run.log_every steps.
class ExpertLog final : public Observer {
 public:
  ExpertLog(const std::filesystem::path& run, const Job& job, Index resumed_step);

  void add(const StepReport& report) override;
  void sync() override { file_.sync(); }

 private:
  Index every_;
  RowFile file_;
};

}  // namespace lockstep::logging
