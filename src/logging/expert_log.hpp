#pragma once

#include "core/log.hpp"
#include "logging/observer.hpp"

namespace lockstep::logging {

// experts.csv: a row for each layer with experts, at the first step and every run.log_every steps.
class ExpertLog final : public Observer {
 public:
  ExpertLog(const Log& log, const std::filesystem::path& run, const Job& job, Index resumed_step);

  void add(const StepReport& report) override;
  void sync() override { file_.sync(); }

 private:
  void warn_of_collapse(const StepReport& report);

  const Log& log_;
  Index every_;
  Index per_token_;
  RowFile file_;
  bool has_warned_ = false;
};

}  // namespace lockstep::logging
