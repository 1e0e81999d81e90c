#include "logging/expert_log.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "store/run_files.hpp"

namespace lockstep::logging {
namespace {

std::string header_for_experts(Index experts) {
  std::string header = "step,layer,balance_loss,z_loss";
  for (Index expert = 0; expert < experts; ++expert) header += fmt::format(",expert_{}", expert);
  return header + '\n';
}

}  // namespace

ExpertLog::ExpertLog(const Log& log, const std::filesystem::path& run, const Job& job, Index resumed_step)
    : log_(log),
      every_(job.run.log_every),
      per_token_(job.model.experts.per_token),
      file_(run / store::kExpertsFile, header_for_experts(job.model.experts.count), resumed_step) {}

void ExpertLog::add(const StepReport& report) {
  if (report.row.step > 1 && report.row.step % every_ != 0) return;
  std::string rows;
  for (const engine::LayerLoad& load : report.loads) {
    rows += fmt::format("{},{},{:.6g},{:.6g},{}\n", report.row.step, load.layer, load.balance_loss,
                        load.z_loss, fmt::join(load.counts, ","));
  }
  file_.append(rows);
  warn_of_collapse(report);
}

// Once in a job. A new router is uneven for a while, and so is the load of a few tokens.
void ExpertLog::warn_of_collapse(const StepReport& report) {
  constexpr Index kSettlingSteps = 100;
  constexpr Index kFewestMeanTokens = 16;
  if (has_warned_ || report.row.step < kSettlingSteps) return;
  for (const engine::LayerLoad& load : report.loads) {
    const Index experts = std::ssize(load.counts);
    const Index mean = std::reduce(load.counts.begin(), load.counts.end()) / experts;
    const Index starved =
        std::ranges::count_if(load.counts, [&](Index tokens) { return 10 * tokens < mean; });
    if (mean < kFewestMeanTokens || 2 * starved <= experts - per_token_) continue;
    log_.warning(
        "at step {}, {} of the {} experts of layer {} get under a tenth of their share of the tokens; to use "
        "them, raise train.balance_loss",
        report.row.step, starved, experts, load.layer);
    has_warned_ = true;
    return;
  }
}

}  // namespace lockstep::logging
