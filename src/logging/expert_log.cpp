#include "logging/expert_log.hpp"

#include <fmt/ranges.h>

#include "store/run_files.hpp"

namespace lockstep::logging {
namespace {

std::string header_for_experts(Index experts) {
  std::string header = "step,layer,balance_loss,z_loss";
  for (Index expert = 0; expert < experts; ++expert) header += fmt::format(",expert_{}", expert);
  return header + '\n';
}

}  // namespace

ExpertLog::ExpertLog(const std::filesystem::path& run, const Job& job, Index resumed_step)
    : every_(job.run.log_every),
      file_(run / store::kExpertsFile, header_for_experts(job.model.experts.count), resumed_step) {}

void ExpertLog::add(const StepReport& report) {
  if (report.row.step > 1 && report.row.step % every_ != 0) return;
  std::string rows;
  for (const engine::LayerLoad& load : report.loads) {
    rows += fmt::format("{},{},{:.6g},{:.6g},{}\n", report.row.step, load.layer, load.balance_loss,
                        load.z_loss, fmt::join(load.counts, ","));
  }
  file_.append(rows);
}

}  // namespace lockstep::logging
