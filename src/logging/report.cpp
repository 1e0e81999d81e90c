#include "logging/report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "core/quantity.hpp"
#include "core/version.hpp"
#include "model/family.hpp"
#include "model/tensor_parts.hpp"
#include "ops/gpu.hpp"
#include "plan/training_phases.hpp"
#include "store/run_files.hpp"

namespace lockstep::logging {
namespace {

std::string describe_speed(const Job& job, double tokens_per_s, double flops_per_token,
                           std::optional<double> peak) {
  const double flops = tokens_per_s * flops_per_token;
  // A run that beats the peak shows that its measurement was disturbed.
  if (peak && flops > *peak) peak.reset();
  return fmt::format(
      "{:>6} {}s/s  {}", format_count(tokens_per_s), job.model.family->objective->noun,
      peak ? fmt::format("{:2.0f}% of peak", 100 * flops / *peak) : format_count(flops) + "FLOP/s");
}

// The first two after the loss, as in ", accuracy 0.9230". metrics.csv has all.
std::string describe_metrics(const model::Objective& objective, const engine::Loss& loss,
                             std::string_view separator) {
  std::string text;
  for (Index metric = 1; metric < std::min<Index>(std::ssize(objective.metrics), 3); ++metric)
    text += fmt::format("{}{} {:.4f}", separator, objective.metrics[metric], loss.mean(metric));
  return text;
}

std::string describe_mesh(const comm::Mesh& mesh) {
  std::string experts = mesh.expert > 1 ? fmt::format("experts over {} ranks, ", mesh.expert) : "";
  if (!mesh.splits_model()) return experts;
  return fmt::format("data {} x tensor {} x pipeline {}, {}", mesh.data, mesh.tensor, mesh.pipeline, experts);
}

// The first and last stages also have the model's two ends.
void print_stages(const Log& log, const Job& job, const plan::Plan& plan) {
  const Index stages = plan.mesh.pipeline;
  if (stages == 1) return;
  std::vector<Index> layers;
  for (const Range units : plan::stage_units(plan.model, job.train.recompute, plan.mesh.pipeline))
    layers.push_back(units.size());
  --layers.front();
  --layers.back();
  log.line("stages   of {} layers, each idle for {:.0f}% of a step or more", fmt::join(layers, " + "),
           100.0 * (stages - 1) / (plan.batch_plan.rounds() + stages - 1));
}

void print_memory(const Log& log, const plan::MemoryUse& memory) {
  std::string kept;
  for (const auto& [kind, bytes] : {std::pair{"weights", memory.weights},
                                    {"master weights", memory.masters},
                                    {"moments", memory.moments},
                                    {"gradient sums", memory.gradient_sums}}) {
    if (bytes > 0) kept += fmt::format("{} {}, ", kind, format_bytes(bytes));
  }
  log.line("memory   {} a rank: {}workspace {}", format_bytes(memory.total()), kept,
           format_bytes(memory.workspace + memory.batches + memory.offload_buffers));
}

// The marks are in steps, or in samples.
std::string describe_schedule(const optim::Settings& optimizer) {
  using enum optim::Decay;
  const optim::Marks marks = optim::marks_of(optimizer);
  const char* unit = optimizer.decay_samples ? "sample" : "step";
  std::string text = fmt::format("lr {:g}", optimizer.lr);
  if (marks.warmup > 0) text += fmt::format(" from {} {:.0f}", unit, marks.warmup);
  if (optimizer.schedule == constant) return text;
  if (marks.decay > marks.warmup) text += fmt::format(" to {} {:.0f}", unit, marks.decay);
  return text + fmt::format(", then {} to {:g} at {} {:.0f}",
                            optimizer.schedule == wsd ? "a cooldown" : "a decay", optimizer.min_lr, unit,
                            marks.end);
}

std::string describe_moment(Index step) {
  return step == 0 ? "before the first step" : fmt::format("after step {}", step);
}

}  // namespace

void print_model(const Log& log, const Job& job, const plan::Plan& plan) {
  const model::Family& family = *job.model.family;
  log.line("model    {} of {} parameters: {}", family.title, format_count(plan.model.parameters.elements()),
           family.describe_shape(job.model));
  log.line("         {}", family.describe_layers(job.model));
  const Index all = plan.model.parameters.elements();
  if (const Index trained = plan.model.parameters.trained_elements(); trained < all) {
    const std::optional<Precision> type = job.model.frozen_weights;
    log.line("         {} parameters are trained ({:.3g}%), and the rest are frozen{}", format_count(trained),
             100.0 * trained / all, type ? fmt::format(", with their matrices in {}", name_of(*type)) : "");
  }
}

void print_update(const Log& log, const Job& job) {
  constexpr std::array kRules = {"AdamW", "Adam", "SGD", "Adagrad", "Lion", "LAMB", "1-bit Adam", "Muon"};
  const optim::Settings& optimizer = job.optimizer;
  log.line("update   {}, {}{}", kRules.at(static_cast<std::size_t>(optimizer.type)),
           describe_schedule(optimizer),
           job.train.z_loss > 0 ? fmt::format("; z-loss {:g}", job.train.z_loss) : "");
  if (optimizer.warmup_steps >= job.train.steps) {
    log.line("note     the run ends during its warm-up of {}, and never reaches optimizer.lr",
             counted(optimizer.warmup_steps, "step"));
  } else if (optimizer.cooldown_steps > optimizer.decay_steps - optimizer.warmup_steps) {
    log.line("note     the warm-up leaves only {} of optimizer.cooldown_steps = {}",
             std::max<Index>(optimizer.decay_steps - optimizer.warmup_steps, 0), *optimizer.cooldown_steps);
  }
  const model::ExpertSettings& experts = job.model.experts;
  if (experts.count > 1 && experts.per_token == 1 && experts.normalises)
    log.line(
        "note     with model.router_normalises a token's only expert has the weight 1, so the routers learn "
        "nothing from the loss");
}

void print_phases(const Log& log, const Job& job) {
  for (Index phase = 0; phase < std::ssize(job.phases); ++phase) {
    const TrainingPhase& own = job.phases[phase];
    const Range steps = plan::steps_of_phase(job, phase);
    log.line("phase {}  {}: {}{} in micro-batches of {}, from {}", phase + 1,
             steps.empty() ? "never, within train.steps"
                           : fmt::format("steps {} to {}", steps.begin + 1, steps.end),
             counted(own.global_batch, "sample"),
             own.sequence == 1 ? "" : fmt::format(" of {}", own.sequence), own.micro_batch, own.data.text);
  }
}

void print_layout(const Log& log, const Job& job, const plan::Plan& plan, Index nodes, Index threads) {
  const model::Settings& model = job.model;
  log.line("step     {}{} in micro-batches of {}, over {}",
           model.sequence == 1 ? "" : fmt::format("{} tokens: ", job.train.global_batch * model.sequence),
           counted(job.train.global_batch, "sample"), job.train.micro_batch,
           counted(plan.batch_plan.rounds(), "round"));
  log.line("layout   {} of {} on {}, {}ZeRO stage {}, {}", counted(plan.mesh.ranks(), "rank"),
           counted(threads, "thread"), counted(nodes, "node"), describe_mesh(plan.mesh), job.zero.stage,
           job.train.recompute == Recompute::full ? "full recomputation" : "no recomputation");
  if (const int parts = model::tensor_parts(job.model);
      plan.target == ops::Target::cpu && parts % plan.mesh.tensor != 0) {
    log.line(
        "         this tensor size has a rounding of its own; those that divide the model's {} share one",
        counted(parts, "part"));
  }
  if (const int groups = plan.sharding.mesh().size(zero::Level::replicas); groups > 1) {
    log.line("         {} shard groups of {}, which meet once a step", groups,
             counted(plan.sharding.settings().shard_ranks.value_or(0), "rank"));
  } else if (job.zero.shard_ranks > plan.mesh.data) {
    log.line("         one shard group, since zero.shard_ranks = {} exceeds the {}", *job.zero.shard_ranks,
             counted(plan.mesh.data, "data-parallel rank"));
  } else if (nodes > 1 && plan.mesh.data > 1) {
    log.line("         one shard group of {}", counted(plan.mesh.data, "rank"));
  }
  print_stages(log, job, plan);
}

// Settings that suit a CPU can leave a GPU ten times slower than it should be.
void print_slow_gpu_settings(const Log& log, const Job& job, const plan::Plan& plan) {
  if (plan.target != ops::Target::gpu) return;
  if (job.train.precision == Precision::fp32) {
    log.warning(
        "fp32 leaves a GPU's tensor cores idle, and is about ten times slower; set train.precision "
        "to {}",
        ops::gpu().value().has_bf16() ? "bf16" : "fp16");
  }
  constexpr Index kFillingElements = 4 << 20;  // of a micro-batch's activations
  const Index filling = ceil_div(kFillingElements, job.model.sequence * job.model.hidden);
  if (job.model.sequence > 1 && 2 * job.train.micro_batch <= filling && plan.batch_plan.rounds() > 1) {
    log.warning(
        "micro-batches of {} leave much of a GPU idle; raise train.micro_batch towards {}, or further",
        counted(plan.tokens_per_micro_batch, "token"), filling);
  }
}

void print_idle_ranks(const Log& log, const Job& job, const plan::Plan& plan) {
  if (plan.idle_ranks() == 0) return;
  log.line(
      "note     {} of {} ranks will sit out the last round; a train.global_batch that is a multiple of {} "
      "keeps all busy",
      plan.idle_ranks(), plan.mesh.ranks(), plan.batch_plan.ranks * job.train.micro_batch);
}

void print_opening(const Log& log, const Job& job, const plan::Plan& plan, const plan::MemoryUse& largest,
                   const plan::Machine& machine, std::string_view data_groups) {
  log.line("Lockstep {}, run directory {}", version(), job.run.dir);
  print_model(log, job, plan);
  print_phases(log, job);
  log.line("{}", data_groups);
  if (job.train.objective == ObjectiveKind::dpo)
    log.line("loss     DPO with a beta of {}, and without dropout", job.dpo.beta);
  print_update(log, job);
  print_layout(log, job, plan, machine.nodes(), ops::thread_count());
  log.line("device   {}{}", machine.describe(),
           machine.peak() ? fmt::format("; measured peak {}FLOP/s", format_count(*machine.peak())) : "");
  print_memory(log, largest);
  print_idle_ranks(log, job, plan);
  print_slow_gpu_settings(log, job, plan);
}

void ProgressLog::add(const StepReport& report) {
  const MetricsRow& row = report.row;
  interval_.add(row);
  if (!row.skipped) metrics_ += row.training;
  if (!first_ && !report.is_last && !row.valid_loss && row.step % job_.run.log_every != 0) return;

  const auto [steps, skipped, not_finite, loss_sum, seconds] = std::exchange(interval_, {});
  const engine::Loss metrics = std::exchange(metrics_, {});
  const model::Objective& objective = plan_.objective;
  const double step_seconds = seconds / steps;
  std::string overflows = skipped > 0 ? fmt::format("  {} skipped", skipped) : "";
  if (skipped > 0 && job_.train.precision == Precision::fp16)
    overflows += fmt::format(", loss scale {}", report.next_loss_scale);
  log_.line("step {:>{}}/{}  loss {:7.4f}{}  lr {:.2e}  norm {:6.3f}  {}  {} left{}", row.step,
            fmt::formatted_size("{}", job_.train.steps), job_.train.steps,
            steps > skipped ? loss_sum / (steps - skipped) : row.loss,
            objective.logs_each_step ? describe_metrics(objective, metrics, "  ") : "", row.lr, row.grad_norm,
            describe_speed(job_, report.batch * job_.model.sequence / step_seconds,
                           plan_.model.flops_per_token, peak_),
            format_duration(step_seconds * (job_.train.steps - row.step)), overflows);
  print_validation(row);
  if (report.test_loss) log_.line("test loss {:.4f} after step {}", *report.test_loss, row.step);
  first_ = false;
}

void ProgressLog::print_validation(const MetricsRow& row) const {
  if (!row.valid_loss) return;
  log_.line("validation loss {:.4f}{} {}", *row.valid_loss,
            describe_metrics(plan_.objective, row.validation, ", "), describe_moment(row.step));
  for (const DatasetLoss& each : row.datasets) log_.line("{:22.4f} on {}", each.loss, each.dataset);
}

void TaskLog::print(const MetricsRow& row) const {
  for (const data::TaskScore& score : row.tasks) {
    log_.line("task {}: accuracy {:.4f}, accuracy_norm {:.4f} {}", score.name, score.accuracy,
              score.accuracy_norm, describe_moment(row.step));
  }
}

void print_closing(const Log& log, const Job& job, const Summary& summary) {
  double total = 0;
  for (const MinMeanMax& phase : summary.phases) total += phase.mean;
  log.line("\n{:<10}{:>10}{:>10}{:>10}{:>8}", "seconds", "min", "mean", "max", "share");
  for (std::size_t phase = 0; phase < summary.phases.size(); ++phase) {
    const MinMeanMax& spread = summary.phases[phase];
    const auto kind = static_cast<engine::Phase>(phase);
    if ((kind == engine::Phase::pipeline || kind == engine::Phase::audit) && spread.max == 0) continue;
    log.line("{:<10}{:10.2f}{:10.2f}{:10.2f}{:7.1f}%", engine::kPhaseNames[phase], spread.min, spread.mean,
             spread.max, 100 * spread.mean / total);
  }
  log.line("\n{} in {}: {}  {} on the largest rank", counted(summary.steps, "step"), format_duration(total),
           describe_speed(job, summary.tokens_per_s, summary.flops_per_token, summary.peak_flops_per_s),
           format_bytes(summary.peak_device_bytes > 0 ? summary.peak_device_bytes : summary.peak_rss_bytes));
  if (const Index rollbacks = std::ssize(summary.history.rollbacks); rollbacks > 0)
    log.line("the run has gone back from {}; `lockstep inspect` lists them",
             counted(rollbacks, "loss spike"));
  const store::Validated& best = summary.history.retention.best;
  if (best.step == 0) return;
  log.line("{} is the best checkpoint, of step {}: validation loss {:.4f}{}",
           (std::filesystem::path(job.run.dir) / store::kBestLink).string(), best.step, best.loss,
           summary.initial_valid_loss ? fmt::format(", from {:.4f}", *summary.initial_valid_loss) : "");
}

}  // namespace lockstep::logging
