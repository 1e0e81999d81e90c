#include "logging/summary.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "comm/world.hpp"
#include "core/version.hpp"
#include "ops/gpu.hpp"
#include "plan/fit.hpp"
#include "plan/libraries.hpp"

namespace lockstep::logging {

Summary summarise(const comm::Communicator& ranks, const Job& job, const plan::Plan& plan,
                  const plan::Machine& machine, Index image_bytes, const RankTotals& mine) {
  const std::vector<RankTotals> all = ranks.all_gather(mine, "the others' timers");
  const Index planned = plan::peak_bytes(plan, ops::thread_count()) + plan::library_bytes(job, plan) +
                        plan::own_image_bytes(plan.target, image_bytes, machine.node().size());
  Summary summary{.steps = mine.steps,
                  .repeated_steps = mine.repeated_steps,
                  .audits = mine.audits,
                  .tokens_per_s = mine.tokens / all.front().step_seconds,
                  .flops_per_token = plan.model.flops_per_token,
                  .peak_flops_per_s = machine.peak(),
                  .peak_rss_bytes = std::ranges::max(all, {}, &RankTotals::peak_rss_bytes).peak_rss_bytes,
                  .peak_device_bytes = ranks.max(ops::peak_device_bytes(), "the others' timers"),
                  .planned_peak_bytes = ranks.max(planned, "the others' plans"),
                  .memory = plan::largest_memory(ranks, plan)};
  for (std::size_t phase = 0; phase < mine.phases.size(); ++phase) {
    MinMeanMax spread{mine.phases[phase], 0, mine.phases[phase]};
    for (const RankTotals& totals : all) {
      const double seconds = totals.phases[phase];
      spread = {std::min(spread.min, seconds), spread.mean + seconds / ranks.size(),
                std::max(spread.max, seconds)};
    }
    summary.phases.push_back(spread);
  }
  return summary;
}

std::string to_json(const Summary& summary, const Job& job, const plan::Plan& plan,
                    const plan::Machine& machine, Index step) {
  using Json = nlohmann::ordered_json;
  Json phases;
  for (std::size_t phase = 0; phase < summary.phases.size(); ++phase) {
    const MinMeanMax& spread = summary.phases[phase];
    phases[std::string(engine::kPhaseNames[phase])] = {
        {"min", spread.min}, {"mean", spread.mean}, {"max", spread.max}};
  }
  Json training_phases = Json::array();
  for (const TrainingPhase& phase : job.phases) {
    training_phases.push_back({{"after", phase.after},
                               {"data", phase.data.text},
                               {"global_batch", phase.global_batch},
                               {"micro_batch", phase.micro_batch},
                               {"sequence", phase.sequence}});
  }
  const store::DirectoryHistory& history = summary.history;
  Json rollbacks = Json::array();
  for (const auto& [from, to, skipped, loss] : history.rollbacks)
    rollbacks.push_back({{"from", from}, {"to", to}, {"skipped_samples", skipped}, {"loss", loss}});
  const store::Validated& best = history.retention.best;
  const plan::MemoryUse& memory = summary.memory;
  const Json json = {
      {"step", step},
      {"steps_timed", summary.steps},
      {"steps_repeated", summary.repeated_steps},
      {"audits", summary.audits},
      {"parameters", plan.model.parameters.elements()},
      {"initial_valid_loss", summary.initial_valid_loss ? Json(*summary.initial_valid_loss) : Json()},
      {"best_step", best.step > 0 ? Json(best.step) : Json()},
      {"best_valid_loss", best.step > 0 ? Json(best.loss) : Json()},
      {"training_phases", training_phases},
      {"parent",
       history.parent.empty() ? Json() : Json{{"run", history.parent}, {"step", history.parent_step}}},
      {"rollbacks", rollbacks},
      {"tokens_per_s", summary.tokens_per_s},
      {"samples_per_s", summary.tokens_per_s / job.model.sequence},
      {"model_flops_per_s", summary.tokens_per_s * summary.flops_per_token},
      {"peak_flops_per_s", summary.peak_flops_per_s ? Json(*summary.peak_flops_per_s) : Json()},
      {"peak_rss_bytes", summary.peak_rss_bytes},
      {"peak_device_bytes", summary.peak_device_bytes},
      {"planned_peak_bytes", summary.planned_peak_bytes},
      {"memory",
       {{"weights", memory.weights},
        {"master_weights", memory.masters},
        {"moments", memory.moments},
        {"gradient_sums", memory.gradient_sums},
        {"workspace", memory.workspace + memory.batches + memory.offload_buffers},
        {"planned", memory.total()}}},
      {"offload", {{"host_bytes", memory.host.total()}, {"disk_bytes", memory.disk.total()}}},
      {"phases", phases},
      {"layout",
       {{"ranks", plan.mesh.ranks()},
        {"data", plan.mesh.data},
        {"tensor", plan.mesh.tensor},
        {"pipeline", plan.mesh.pipeline},
        {"expert", plan.mesh.expert},
        {"nodes", machine.nodes()},
        {"shared_memory", plan.topology.shares_memory()},
        {"threads", ops::thread_count()},
        {"rounds", plan.batch_plan.rounds()},
        {"zero_stage", job.zero.stage},
        {"recompute", job.train.recompute == Recompute::full ? "full" : "none"},
        {"processor", machine.device_name()},
        {"instruction_set", machine.kernels_name()}}},
      {"versions",
       {{"lockstep", version()},
        {"commit", commit()},
        {"compiler", __VERSION__},
        {"kokkos", ops::backend_version()},
        {"mpi", comm::library_version()}}},
  };
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace lockstep::logging
