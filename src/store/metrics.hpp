#pragma once

#include <optional>

#include "comm/communicator.hpp"
#include "store/row_file.hpp"
#include "store/run_directory.hpp"

namespace lockstep::store {

struct MetricsRow {
  Index step = 0;
  Index tokens = 0;
  float loss = 0;
  double lr = 0;
  float grad_norm = 0;
  double loss_scale = 1;
  double seconds = 0;
  std::optional<float> valid_loss;
  double tokens_per_s = 0;
  std::optional<double> valid_accuracy;  // a classifier's, beside valid_loss
  bool skipped = false;                  // not a column: such a row's loss or grad_norm is not finite
};

// metrics.csv: one row for each step, however often the run was restarted.
class Metrics {
 public:
  // Collective. Drops what an earlier attempt wrote after `resumed_step`, which is 0 for a fresh run.
  Metrics(const comm::Communicator& ranks, const RunDirectory& directory, Index resumed_step,
          bool with_accuracy = false);

  // These two are not collective: they do nothing off the root, and may throw on it.
  void append(const MetricsRow& row);
  void sync();

 private:
  std::optional<RowFile> file_;  // on the root
  bool with_accuracy_;
};

}  // namespace lockstep::store
