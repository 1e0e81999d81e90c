#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "comm/communicator.hpp"
#include "core/file.hpp"
#include "data/task.hpp"
#include "engine/loss.hpp"
#include "store/run_directory.hpp"

namespace lockstep::logging {

// A CSV file whose first column never counts down, however often the run was restarted. Failures throw
// std::system_error.
class RowFile {
 public:
  // Drops the rows that an earlier attempt wrote beyond `resumed`, which is 0 for a fresh run.
  RowFile(const std::filesystem::path& path, std::string_view header, Index resumed);

  // Whole lines. Those that cannot be written are kept, and tried again by the next call of either.
  void append(std::string_view text);
  void sync();

 private:
  File file_;
  Index length_;
  std::string unwritten_;
};

struct DatasetLoss {
  std::string dataset;
  float loss;
  Index targets;
  std::uint64_t identity;  // a hash of the samples
};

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
  engine::Loss training, validation;   // for the objective's other metrics; the second is beside valid_loss
  bool skipped = false;                // not a column: such a row's loss or grad_norm is not finite
  std::vector<data::TaskScore> tasks;  // if they were scored
  // These are beside valid_loss, for valid_loss.csv. One dataset alone is not listed.
  std::uint64_t valid_identity = 0;
  std::vector<DatasetLoss> datasets;
  std::uint64_t fingerprint = 0;
};

// metrics.csv: one row for each step, however often the run was restarted.
class Metrics {
 public:
  // Collective. Drops what an earlier attempt wrote after `resumed_step`, which is 0 for a fresh run. A task
  // that is new to the run adds its columns to the file, and one that has been dropped keeps them.
  Metrics(const comm::Communicator& ranks, const store::RunDirectory& directory, Index resumed_step,
          model::Objective objective = model::objectives::next_token(),
          std::span<const data::Task> tasks = {});

  // These two are not collective: they do nothing off the root, and may throw on it.
  void append(const MetricsRow& row);
  void sync();

 private:
  std::optional<RowFile> file_;  // on the root
  model::Objective objective_;
  std::vector<std::string> tasks_;  // that have columns, before the fingerprint
};

// By step, up to the last whole row of a metrics.csv; 0 where there is none.
std::vector<std::uint64_t> read_fingerprints(const std::filesystem::path& path);

}  // namespace lockstep::logging
