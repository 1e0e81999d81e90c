#include "train/run.hpp"

#include <fmt/core.h>

#include <functional>
#include <stdexcept>

#include "comm/world.hpp"
#include "core/quantity.hpp"
#include "logging/recorder.hpp"
#include "logging/report.hpp"
#include "plan/fit.hpp"
#include "plan/training_phases.hpp"
#include "store/base.hpp"
#include "store/checkpoint_format.hpp"
#include "store/run_files.hpp"
#include "train/health.hpp"
#include "train/loop.hpp"
#include "train/start.hpp"
#include "train/tasks.hpp"

namespace lockstep::train {
namespace {

// Checkpoints::restore has zeroed whatever of the reducer's the checkpoint does not have for this many ranks.
void settle_rank_state(store::CheckpointHeader& position, const Job& job, int ranks, const Log& log) {
  const std::string_view state = zero::reducer_for(job.optimizer).rank_state;
  if (position.error_ranks == 0 || (!state.empty() && position.error_ranks == ranks)) return;
  if (!state.empty()) {
    log.line("note     {} were saved by {}, and start from zero on {}", state,
             counted(position.error_ranks, "rank"), ranks);
  }
  position.error_ranks = 0;
}

std::optional<store::Base> open_base(const comm::Communicator& ranks, const plan::Plan& plan,
                                     const std::optional<store::Resumed>& resumed) {
  if (!resumed || plan.base_bytes() == 0) return std::nullopt;
  return store::Base(ranks, resumed->path, resumed->header.base);
}

// A base has model.from's own values, whatever the precision. Random ones were rounded as they were drawn.
void note_rounded_base(const store::Base& base, const Job& job, const Log& log) {
  const Precision stored = base.reader().tensors().front().precision;
  if (job.starts_from_weights() || stored == Precision::fp32 || stored == job.train.precision) return;
  log.line("note     the frozen tensors were rounded to {} when the run began, and keep those values in {}",
           name_of(stored), name_of(job.train.precision));
}

// A run that has come to its last step with a ruined model has failed.
void judge_end(const Job& job, const store::CheckpointHeader& end, const Log& log) {
  const store::History& history = end.history;
  const Health health = health_of(history.loss, job.train.precision);
  if (health == Health::sound) return;
  const std::string finding = fmt::format("{}. {}", describe_trouble(history.loss),
                                          describe_way_back(job.run.dir, history.directory.retention));
  if (health == Health::risen) return log.warning("at the end of the run {}", finding);
  throw std::runtime_error(fmt::format("the run has diverged by its last step, {}: {}. Try {}", end.step,
                                       finding, kGentlerUpdates));
}

std::string_view key_of_length(const TrainSettings& train, Index step) {
  if (step < train.steps) return "train.tokens";
  return train.epochs ? "train.epochs" : train.samples ? "train.samples" : "train.steps";
}

batch::StopLimits limits_of(const RunSettings& run) {
  batch::StopLimits limits{{std::filesystem::path(run.dir) / store::kStopFile},
                           run.walltime,
                           run.stop_after,
                           run.stop_every,
                           run.save ? run.save_interval : 0.0};
  if (!run.stop_file.empty()) limits.stop_files.emplace_back(run.stop_file);
  return limits;
}

// While it lives, a job that ends by an error or a hang leaves the status `failed`.
class FailureMark {
 public:
  FailureMark(store::RunDirectory& directory, double hang_timeout)
      : directory_(directory), hang_timeout_(hang_timeout) {
    comm::set_hang_timeout(hang_timeout, [&directory] { directory.mark_hung(); });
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

// One phase's plan for this rank. Making it is collective, and throws SettingError unless it fits.
struct Layout {
  Layout(const comm::Communicator& ranks, const plan::Machine& machine, const Request& request,
         const Job& phase, const Log& log)
      : job(with_shard_ranks(ranks, machine, phase)),
        plan(job, plan::choose_topology(ranks, machine.target(), job, log), ranks.rank(), machine.target()),
        offload_lines(plan::check_offload(ranks, machine, job, plan)),
        spare_bytes(
            plan::check_memory(ranks, machine, job, plan, std::bind_front(request.what_would_fit, phase))) {}

  static Job with_shard_ranks(const comm::Communicator& ranks, const plan::Machine& machine, Job job) {
    job.zero.shard_ranks = plan::choose_shard_ranks(ranks, machine, job);
    return job;
  }

  Job job;
  plan::Plan plan;
  std::vector<std::string> offload_lines;
  Index spare_bytes;
};

// Where a job goes on.
struct Restart {
  Index phase;
  std::optional<store::CheckpointHeader>
      spiked;  // from the return point of this, and not the newest checkpoint
};

// All that a job does, in one training loop after another. Each has a plan and an engine of its own.
class Trainer {
 public:
  Trainer(const comm::Communicator& ranks, const plan::Machine& machine, const DataSources& sources,
          const Request& request, const Log& log)
      : ranks_(ranks), machine_(machine), sources_(sources), request_(request), log_(log) {}

  void run();

 private:
  Layout lay_out(Index phase, const Log& log) const;
  std::optional<Restart> train(const Restart& from);
  std::optional<store::Base> load_weights(const Job& job, const plan::Plan& plan, engine::Engine& engine,
                                          const std::optional<store::Resumed>& resumed) const;
  void print_start(const Layout& layout, const Start& start) const;
  std::optional<Restart> close(const Job& job, const std::optional<batch::Stop>& stop,
                               const store::CheckpointHeader& end);

  const comm::Communicator& ranks_;
  const plan::Machine& machine_;
  const DataSources& sources_;
  const Request& request_;
  const Log& log_;
  std::vector<data::Task> tasks_;
  std::optional<store::RunDirectory> directory_;
  std::optional<batch::StopRules> stop_rules_;
  bool has_trained_ = false;
};

// Whatever can be refused is refused before the run directory changes or memory is allocated.
void Trainer::run() {
  const Job& job = request_.job;
  const std::vector<Index> saved = store::checkpoint_steps(ranks_, job.run.dir);
  const Index first = plan::phase_of_step(job, saved.empty() ? 1 : saved.back() + 1);
  for (Index phase = first + 1; phase <= plan::phase_of_step(job, job.train.steps); ++phase) {
    lay_out(phase, Log(false));
    plan::for_phase(job, phase, [&](const Job&) { sources_[phase]->check_ahead(); });
  }
  ranks_.agree("the others to read the tasks", [&] { tasks_ = open_tasks(job, request_.tokenizer, log_); });
  try {
    for (std::optional<Restart> next = Restart{first}; next;) next = train(*next);
  } catch (const std::exception&) {
    if (has_trained_) directory_.value().mark_failed();
    throw;
  }
}

Layout Trainer::lay_out(Index phase, const Log& log) const {
  return plan::for_phase(request_.job, phase,
                         [&](const Job& job) { return Layout(ranks_, machine_, request_, job, log); });
}

// Returns nothing once the job is over.
std::optional<Restart> Trainer::train(const Restart& from) {
  const Stopwatch watch;
  Layout layout = lay_out(from.phase, log_);
  Job& job = layout.job;
  const plan::Plan& plan = layout.plan;
  const std::string named = has_trained_ ? "" : job.run.resume_from;
  std::optional<Start> settled;
  std::filesystem::path settled_from;
  const auto settle = [&](const std::optional<store::Resumed>& resumed) -> Start& {
    const std::filesystem::path path = resumed ? resumed->path : "";
    if (settled && path == settled_from) return *settled;
    settled.reset();
    settled_from = path;
    return settled.emplace(
        settle_start(ranks_, machine_, sources_, request_, resumed, from.spiked, layout.spare_bytes, log_));
  };
  const auto phase_after = [&](const std::optional<store::Resumed>& resumed) {
    return plan::phase_of_step(job, resumed ? resumed->header.step + 1 : 1);
  };
  if (!directory_) {
    if (named.empty() && store::checkpoint_steps(ranks_, job.run.dir).empty()) settle(std::nullopt);
    directory_.emplace(ranks_, job.run.dir);
  }
  store::RunDirectory& directory = *directory_;
  engine::PhaseClock clock;
  std::optional<engine::Engine> engine;  // outlives the checkpoints, whose save reads its memory
  store::Checkpoints checkpoints(ranks_, directory, log_);
  if (!has_trained_) {
    const std::optional<store::Resumed> newest = checkpoints.newest(named);
    if (phase_after(newest) != from.phase) return Restart{phase_after(newest)};
    settle(newest);
    open_base(ranks_, plan, newest);  // to refuse it early
  }

  const FailureMark failure_mark(directory, job.run.hang_timeout);
  engine.emplace(ranks_, job, plan, machine_.kernels(), clock);
  const store::ShardedState state = engine->saved_state();
  // The newest checkpoint's tensors may prove damaged, and an older one has another past.
  const std::optional<store::Resumed> resumed =
      from.spiked ? checkpoints.go_back(state, from.spiked->history.directory.retention.return_point)
                  : checkpoints.restore(state, named);
  if (phase_after(resumed) != from.phase) return Restart{phase_after(resumed)};
  Start& start = settle(resumed);
  job = start.job;
  store::CheckpointHeader& position = start.header;
  if (resumed && job.train.is_finished(position.step, position.tokens)) {
    judge_end(job, position, log_);
    directory.set_status(store::Status::finished);
    log_.line("The run in {} is finished, at step {}: nothing to do. A higher {} extends it", job.run.dir,
              position.step, key_of_length(job.train, position.step));
    return std::nullopt;
  }
  print_start(layout, start);
  settle_rank_state(position, job, ranks_.size(), log_);
  const std::optional<store::Base> base = load_weights(job, plan, *engine, resumed);

  batch::StopRules& stop_rules =
      stop_rules_ ? *stop_rules_ : stop_rules_.emplace(ranks_, limits_of(job.run), log_);
  if (const auto stop = from.spiked ? std::nullopt : stop_rules.before_start())
    return close(job, stop, position);
  if (job.run.save) {
    if (base) {
      base->add_to(job.run.dir);
    } else if (plan.base_bytes() > 0) {
      log_.line("Saving the frozen tensors, {}, once for all checkpoints", format_bytes(plan.base_bytes()));
      position.base =
          store::save_base(ranks_, job.run.dir, engine->state().base_state(request_.first_weights.read));
    }
    checkpoints.claim_space(store::estimate_bytes(position, state), position.history.directory.retention);
  }
  if (!resumed || !resumed->is_own) {
    if (const auto folder = directory.set_earlier_run_aside())
      log_.line("An earlier job here left no checkpoint, so the run starts again; its records are in {}",
                folder->string());
  }
  if (const auto stop =
          start.reference.complete({job, *engine, stop_rules, directory, log_}, position.history))
    return close(job, stop, position);
  logging::Recorder recorder(ranks_, directory, log_, job, plan, machine_, tasks_, position);
  directory.write_input(position.input);
  directory.set_status(store::Status::running);
  log_.line("");

  clock = {};
  has_trained_ = true;
  TrainingLoop loop({ranks_, log_, job, plan, machine_, start.data, tasks_, *engine, clock, state,
                     checkpoints, recorder, stop_rules, directory, watch.seconds()},
                    position);
  const LoopEnd end = loop.run();
  if (end.kind == LoopEnd::Kind::spike) {
    const Index return_point = loop.position().history.directory.retention.return_point;
    return Restart{plan::phase_of_step(job, return_point + 1), loop.position()};
  }
  logging::print_closing(log_, job, loop.write_summary());
  if (end.kind != LoopEnd::Kind::phase_over) return close(job, end.stop, loop.position());
  log_.line("\nPhase {} begins", from.phase + 2);
  return Restart{from.phase + 1};
}

void Trainer::print_start(const Layout& layout, const Start& start) const {
  logging::print_opening(log_, layout.job, layout.plan, plan::largest_memory(ranks_, layout.plan), machine_,
                         start.data.description);
  for (const std::string& line : layout.offload_lines) log_.line("{}", line);
  for (const std::string& note : start.notes) log_.line("note     {}", note);
  if (!request_.origin.empty() && !has_trained_) log_.line("from     {}", request_.origin);
}

// Those that Checkpoints has not restored. Returns the base, if it took frozen ones from there.
std::optional<store::Base> Trainer::load_weights(const Job& job, const plan::Plan& plan,
                                                 engine::Engine& engine,
                                                 const std::optional<store::Resumed>& resumed) const {
  std::optional<store::Base> base = open_base(ranks_, plan, resumed);
  if (base) {
    note_rounded_base(*base, job, log_);
    base->load(engine.state().base_state());
    engine.state().load_quantised(
        [&](const model::Parameter& parameter, Range elements, Precision precision, std::byte* to) {
          base->read("weights/" + parameter.name, parameter.held, elements, precision, to);
        });
  }
  if (resumed) {
    engine.state().share_owned_parts();
  } else {
    engine.state().initialise(plan::random_key(job, "weights"), request_.first_weights);
  }
  return base;
}

std::optional<Restart> Trainer::close(const Job& job, const std::optional<batch::Stop>& stop,
                                      const store::CheckpointHeader& end) {
  store::RunDirectory& directory = directory_.value();
  if (stop) {
    directory.set_status(stop->by_user ? store::Status::stopped : store::Status::paused);
    log_.line("{} at step {}: {}. {}", stop->by_user ? "stopped" : "paused", end.step, stop->reason,
              job.run.save ? "The same command resumes the run" : "Nothing was saved");
  } else {
    judge_end(job, end, log_);
    directory.set_status(store::Status::finished);
    log_.line("finished at step {}", end.step);
  }
  return std::nullopt;
}

}  // namespace

void run(const comm::Communicator& ranks, const plan::Machine& machine, const DataSources& sources,
         const Request& request, const Log& log) {
  Trainer(ranks, machine, sources, request, log).run();
}

}  // namespace lockstep::train
