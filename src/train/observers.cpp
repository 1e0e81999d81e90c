#include "train/observers.hpp"

#include "train/megatron_log.hpp"
#include "train/plots.hpp"
#include "train/report.hpp"

namespace lockstep::train {

std::vector<std::unique_ptr<Observer>> make_observers(const Log& log, const Job& job, const Plan& plan,
                                                      const Machine& machine,
                                                      const store::CheckpointHeader& start) {
  std::vector<std::unique_ptr<Observer>> observers;
  observers.push_back(std::make_unique<DeepSpeedLog>(log, job));
  if (job.run.log_format == LogFormat::lockstep) {
    observers.push_back(std::make_unique<ProgressLog>(log, job, plan.model.flops_per_token, machine.peak()));
  } else {
    observers.push_back(std::make_unique<MegatronLog>(log, job, plan.mesh.ranks()));
  }
  if (job.run.tensorboard_every > 0) observers.push_back(std::make_unique<MegatronPlots>(job, start));
  if (!job.run.monitor_tensorboard_dir.empty() || !job.run.monitor_csv_dir.empty())
    observers.push_back(std::make_unique<DeepSpeedPlots>(job, start));
  return observers;
}

}  // namespace lockstep::train
