#include "store/metrics.hpp"

#include <fmt/format.h>

#include <iterator>

#include "store/run_files.hpp"

namespace lockstep::store {
namespace {

constexpr std::string_view kColumns =
    "step,tokens,loss,lr,grad_norm,loss_scale,seconds,valid_loss,tokens_per_s";

}  // namespace

Metrics::Metrics(const comm::Communicator& ranks, const RunDirectory& directory, Index resumed_step,
                 bool with_accuracy)
    : with_accuracy_(with_accuracy) {
  const std::string header = fmt::format("{}{}\n", kColumns, with_accuracy ? ",valid_accuracy" : "");
  ranks.on_root("the metrics file",
                [&] { file_.emplace(directory.path() / kMetricsFile, header, resumed_step); });
}

void Metrics::append(const MetricsRow& row) {
  if (!file_) return;
  // fmt writes the shortest decimal that reads back as the same float or double.
  fmt::memory_buffer line;
  fmt::format_to(std::back_inserter(line), "{},{},{},{},{},{},{},", row.step, row.tokens, row.loss, row.lr,
                 row.grad_norm, row.loss_scale, row.seconds);
  if (row.valid_loss) fmt::format_to(std::back_inserter(line), "{}", *row.valid_loss);
  fmt::format_to(std::back_inserter(line), ",{}{}", row.tokens_per_s, with_accuracy_ ? "," : "");
  if (row.valid_accuracy) fmt::format_to(std::back_inserter(line), "{}", *row.valid_accuracy);
  line.push_back('\n');
  file_->append({line.data(), line.size()});
}

void Metrics::sync() {
  if (file_) file_->sync();
}

}  // namespace lockstep::store
