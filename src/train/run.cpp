#include "train/run.hpp"

#include <fmt/core.h>

#include "batch/environment.hpp"
#include "comm/world.hpp"
#include "core/quantity.hpp"
#include "train/attempt.hpp"
#include "train/attempt_record.hpp"
#include "train/choose_topology.hpp"
#include "train/observers.hpp"
#include "train/offload.hpp"
#include "train/report.hpp"
#include "train/saved_state.hpp"

namespace lockstep::train {
namespace {

// Throws unless the run can go on from `saved`, and returns what the user should know.
std::vector<std::string> check_resume(const Request& request, const store::CheckpointHeader& saved,
                                      const store::CheckpointHeader& now) {
  std::vector<std::string> notes =
      request.check_resume(saved.input, saved.step, saved.data_fingerprint != now.data_fingerprint);
  if (saved.kernels != now.kernels) {
    notes.push_back(
        fmt::format("the run has used the {} kernels and now uses the {} ones, so its bits will differ from "
                    "an unbroken run's; run.instruction_set pins them",
                    saved.kernels, now.kernels));
  }
  return notes;
}

// The header's description of this attempt, at the step that `saved` has reached. The generation settings
// stay those that the run began with, and so does the tokenizer if the data no longer names one.
store::CheckpointHeader continued(store::CheckpointHeader saved, const store::CheckpointHeader& now) {
  saved.input = now.input;
  if (!now.tokenizer.empty()) saved.tokenizer = now.tokenizer;
  saved.data_fingerprint = now.data_fingerprint;
  saved.ordered_samples = now.ordered_samples;
  saved.ordered_validation_samples = now.ordered_validation_samples;
  saved.kernels = now.kernels;
  return saved;
}

// Checkpoints::restore has zeroed any errors that the checkpoint does not have for this many ranks.
void settle_errors(store::CheckpointHeader& position, const Plan& plan, const Log& log) {
  const bool compresses = !plan.sharding.signs().empty();
  if (position.error_ranks == 0 || (compresses && position.error_ranks == plan.deal.ranks)) return;
  if (compresses) {
    log.line("note     1-bit Adam's error buffers were saved by {}, and start from zero on {}",
             counted(position.error_ranks, "rank"), plan.deal.ranks);
  }
  position.error_ranks = 0;
}

void load_first_weights(const comm::Communicator& ranks, const ReadWeights& read,
                        const model::ParameterList& parameters, zero::State& state) {
  ranks.agree("the others to read their weights", [&] {
    for (const zero::OwnedPart& part : state.owned_parts()) {
      load_weights(read, parameters[part.parameter], part.elements, Precision::fp32, part.weights.extent);
    }
  });
  state.share_owned_parts();
}

void close(store::RunDirectory& directory, const Job& job, const std::optional<batch::Stop>& stop, Index step,
           const Log& log) {
  if (!stop) {
    directory.set_status(store::Status::finished);
    log.line("finished at step {}", step);
    return;
  }
  directory.set_status(stop->by_user ? store::Status::stopped : store::Status::paused);
  log.line("{} at step {}: {}. {}", stop->by_user ? "stopped" : "paused", step, stop->reason,
           job.run.save ? "The same command resumes the run" : "Nothing was saved");
}

// While it lives, a job that ends by an error or a hang leaves the status `failed`.
class FailureMark {
 public:
  FailureMark(store::RunDirectory& directory, double hang_timeout)
      : directory_(directory), hang_timeout_(hang_timeout) {
    comm::set_hang_timeout(hang_timeout, [&directory] { directory.mark_failed(); });
  }
  FailureMark(const FailureMark&) = delete;
  ~FailureMark() {
    comm::set_hang_timeout(hang_timeout_);
    if (std::uncaught_exceptions() > 0) directory_.mark_failed();
  }

 private:
  store::RunDirectory& directory_;
  double hang_timeout_;
};

}  // namespace

void run(const comm::Communicator& ranks, const Machine& machine, const DataSurvey& survey,
         const Request& request, const Log& log) {
  // Whatever can be refused is refused before the run directory changes or memory is allocated.
  const Job& job = request.job;
  const Plan plan(job, choose_topology(ranks, job, log), ranks.rank());
  const std::vector<std::string> offload_lines = check_offload(ranks, machine, job, plan);
  const Index spare_bytes = check_memory(ranks, machine, job, plan, request.what_would_fit);
  store::CheckpointHeader position{
      .input = request.input,
      .tokenizer = request.tokenizer,
      .generation = request.generation,
      .data_fingerprint =
          ranks.broadcast(ranks.is_root() ? survey.fingerprint() : "", 0, "the data's fingerprint"),
      .kernels = std::string(machine.kernels_name())};

  store::RunDirectory directory(ranks, job.run.dir);
  PhaseClock clock;
  std::optional<Stepper> stepper;  // outlives the checkpoints, whose save reads its memory
  store::Checkpoints checkpoints(ranks, directory, {job.run.keep, job.run.keep_every}, log);
  const std::optional<store::CheckpointHeader> newest = checkpoints.newest_header(job.run.resume_from);
  if (newest) check_resume(request, *newest, position);
  const Data data =
      survey.open(machine.node(), spare_bytes, newest.value_or(store::CheckpointHeader{}), position);

  const FailureMark failure_mark(directory, job.run.hang_timeout);
  stepper.emplace(ranks, job, plan, machine.kernels(), clock);
  const store::ShardedState state = saved_state(plan.sharding, job.optimizer, stepper->state());
  const std::optional<store::CheckpointHeader> saved = checkpoints.restore(state, job.run.resume_from);
  if (saved && job.train.is_finished(saved->step, saved->tokens)) {
    directory.set_status(store::Status::finished);
    return log.line("The run in {} is finished, at step {}: nothing to do. A higher {} extends it",
                    job.run.dir, saved->step,
                    saved->step >= job.train.steps ? "train.steps" : "train.tokens");
  }

  print_opening(log, job, plan, largest_memory(ranks, plan), machine, survey.describe());
  for (const std::string& line : offload_lines) log.line("{}", line);
  for (const std::string& note : data.notes) log.line("note     {}", note);
  if (saved) {
    for (const std::string& note : check_resume(request, *saved, position)) log.line("note     {}", note);
    position = continued(*saved, position);
    settle_errors(position, plan, log);
    stepper->state().share_owned_parts();
  } else if (!job.model_from.empty()) {
    log.line("from     {}", job.model_from);
    load_first_weights(ranks, request.first_weights, plan.model.parameters, stepper->state());
  } else {
    stepper->state().initialise(random_key(job, "weights"));
  }
  batch::StopRules stop_rules(
      ranks,
      {directory.path(), batch::within_time_limit(job.run.walltime), job.run.stop_after, job.run.stop_every},
      log);
  if (const auto stop = stop_rules.before_start()) return close(directory, job, stop, position.step, log);

  if (job.run.save) checkpoints.check_space(plan.checkpoint_bytes());
  std::vector<std::unique_ptr<Observer>> observers;
  ranks.on_root("the logs to be opened", [&] {
    observers = make_observers(log, job, plan, machine, position);
    record_attempt(directory.path(), position.step, ranks.size(), machine);
  });
  directory.write_input(request.input);
  directory.set_status(store::Status::running);
  store::Metrics metrics(ranks, directory, position.step, /*with_accuracy=*/job.model.takes_images());
  log.line("");
  clock = {};
  Attempt attempt({ranks, log, job, plan, machine, data, *stepper, clock, state, checkpoints, metrics,
                   observers, stop_rules, directory},
                  position);
  const std::optional<batch::Stop> stop = attempt.run();

  print_closing(log, job, attempt.write_summary());
  close(directory, job, stop, attempt.step(), log);
}

}  // namespace lockstep::train
