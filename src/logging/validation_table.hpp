#pragma once

#include <filesystem>

#include "logging/observer.hpp"

namespace lockstep::logging {

// valid_loss.csv: for each validation a row of the whole, and one for each of its datasets.
class ValidationTable : public Observer {
 public:
  // Drops what an earlier attempt wrote after `resumed_step`.
  ValidationTable(const std::filesystem::path& run, Index resumed_step);

  void add(const StepReport& report) override { add_first_validation(report.row); }
  void add_first_validation(const MetricsRow& row) override;
  void sync() override { file_.sync(); }

 private:
  RowFile file_;
};

}  // namespace lockstep::logging
