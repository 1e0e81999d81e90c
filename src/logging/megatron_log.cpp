#include "logging/megatron_log.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string>

namespace lockstep::logging {
namespace {

// Megatron's own count of a step's FLOPs, which includes recomputation and the masked half of attention.
double megatron_flops(const Job& job, Index batch) {
  const model::Settings& model = job.model;
  const Index projections = 2 + 2 / (model.heads / model.kv_heads);  // rounded down, as upstream has it
  const Index mlp_matrices = model.gated() ? 3 : 2;
  const Index per_layer = projections * model.hidden + 2 * model.sequence + mlp_matrices * model.ffn_hidden;
  const double per_token = 1.0 * model.hidden * (model.layers * per_layer + model.vocabulary);
  const int passes = job.train.recompute == Recompute::full ? 4 : 3;
  return 2 * per_token * batch * model.sequence * passes;
}

}  // namespace

void MegatronLog::add(const StepReport& report) {
  const MetricsRow& row = report.row;
  interval_.add(row);
  if (row.step % job_.run.log_every == 0) {
    print_iteration(report);
    interval_ = {};
  }

  const auto draw_from = [](std::string_view set, Index samples) {
    return fmt::format(" on {}-sample draw from {} set", samples, set);
  };
  if (report.validation_loss) print_evaluation(row.step, "", *report.validation_loss);
  if (report.closing_loss)
    print_evaluation(row.step, draw_from("validation", report.validated_samples), *report.closing_loss);
  if (report.test_loss)
    print_evaluation(row.step, draw_from("test", report.tested_samples), *report.test_loss);
}

void MegatronLog::print_iteration(const StepReport& report) const {
  const MetricsRow& row = report.row;
  const double seconds = interval_.seconds / interval_.steps;
  const double loss = interval_.loss_sum / std::max<Index>(1, interval_.steps - interval_.skipped);
  // DeepSpeed's engine tells Megatron no norm, and has no scale in its plainest optimizer.
  const bool engine = job_.run.log_format == LogFormat::megatron_deepspeed;
  const bool has_scale = !engine || job_.zero.stage > 0 || job_.train.precision == Precision::fp16;

  std::string optional;
  if (loss > 0) optional += fmt::format(" lm loss: {:.6E} |", loss);
  if (has_scale) optional += fmt::format(" loss scale: {:.1f} |", report.next_loss_scale);
  if (!engine && !report.row.skipped) optional += fmt::format(" grad norm: {:.3f} |", row.grad_norm);
  log_.line(
      " iteration {:8}/{:8} | consumed samples: {:12} | consumed tokens: {:12} |"
      " elapsed time per iteration (ms): {:.1f} | learning rate: {:.3E} | global batch size: {:5} |{}"
      " actual seqlen: {:5} | number of skipped iterations: {:3} | number of nan iterations: {:3} |"
      " samples per second: {:.3f} | tokens per gpu per second (tgs): {:.3f} | TFLOPs: {:.2f} |",
      row.step, job_.train.steps, report.samples, row.tokens, 1e3 * seconds, report.next_lr, report.batch,
      optional, job_.model.sequence, interval_.skipped, interval_.not_finite, report.batch / seconds,
      report.batch * job_.model.sequence / seconds / ranks_,
      megatron_flops(job_, report.batch) / seconds / ranks_ / 1e12);
}

void MegatronLog::print_evaluation(Index step, std::string_view draw, float loss) const {
  const std::string line =
      fmt::format(" validation loss at iteration {}{} | lm loss value: {:.6E} | lm loss PPL: {:.6E} | ", step,
                  draw, loss, perplexity(loss));
  log_.line("{0}\n{1}\n{0}", std::string(line.size() + 1, '-'), line);
}

void DeepSpeedLog::add(const StepReport& report) {
  const RunSettings& run = job_.run;
  if (run.deepspeed_log_every && report.row.skipped) {
    log_.line("[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {:.0f}, {} {:.0f}",
              report.row.loss_scale,
              report.next_loss_scale < report.row.loss_scale ? "reducing to" : "keeping",
              report.next_loss_scale);
  }
  if (run.deepspeed_log_every && report.row.step % *run.deepspeed_log_every == 0) {
    // One entry for the parameters that decay, and one for the others.
    log_.line("step={0}, skipped={1}, lr=[{2}, {2}], mom=[({3}, {4}), ({3}, {4})]", report.row.step,
              report.skipped_steps, report.next_lr, job_.optimizer.beta1, job_.optimizer.beta2);
  }
  if (run.log_timers) {
    log_.line(
        "time (ms) | fwd: {:.2f} | bwd: {:.2f} | bwd_inner: {:.2f} | bwd_allreduce: {:.2f} | step: {:.2f}",
        report.forward_ms(), report.backward_ms(), report.milliseconds(engine::Phase::backward),
        report.milliseconds(engine::Phase::reduce), report.milliseconds(engine::Phase::update));
  }
}

}  // namespace lockstep::logging
