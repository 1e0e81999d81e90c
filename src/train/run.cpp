#include "train/run.hpp"

#include <fmt/core.h>

#include <algorithm>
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
#include "store/suspects.hpp"
#include "train/health.hpp"
#include "train/layout.hpp"
#include "train/loop.hpp"
#include "train/start.hpp"
#include "train/tasks.hpp"

namespace lockstep::train {
namespace {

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

// It is no bad input: the job script's next try may get other nodes.
void refuse_faulty_nodes(const std::filesystem::path& run, const batch::Nodes& nodes) {
  for (const std::string& node : store::read_faulty_nodes(run)) {
    if (std::ranges::count(nodes.by_rank(), node) == 0) continue;
    throw std::runtime_error(fmt::format(
        "an audit has found {} faulty; run on other nodes, or once it is repaired remove its line "
        "from {}",
        node, (run / store::kFaultyNodesFile).string()));
  }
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
      : ranks_(ranks), machine_(machine), sources_(sources), request_(request), log_(log), nodes_(ranks) {}

  void run();

 private:
  Layout lay_out(Index phase, const Log& log) const;
  std::optional<Restart> train(const Restart& from);
  void print_start(const Layout& layout, const Start& start) const;
  std::optional<Restart> close(const Job& job, const std::optional<batch::Stop>& stop,
                               const store::CheckpointHeader& end);

  const comm::Communicator& ranks_;
  const plan::Machine& machine_;
  const DataSources& sources_;
  const Request& request_;
  const Log& log_;
  batch::Nodes nodes_;
  std::vector<data::Task> tasks_;
  std::optional<store::RunDirectory> directory_;
  std::optional<batch::StopRules> stop_rules_;
  bool has_trained_ = false;
};

// Whatever can be refused is refused before the run directory changes or memory is allocated.
void Trainer::run() {
  const Job& job = request_.job;
  ranks_.on_root("the list of faulty nodes", [&] { refuse_faulty_nodes(job.run.dir, nodes_); });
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
  const std::optional<store::Base> base = load_weights(ranks_, request_, layout, *engine, resumed, log_);
  position.history.directory.retention.add_nodes(position.step, nodes_.by_rank(),
                                                 Auditor::is_on(job, plan.target));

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
  TrainingLoop loop({ranks_, nodes_, log_, job, plan, machine_, start.data, tasks_, *engine, clock, state,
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
  if (const Job& job = layout.job; job.run.audit_every != 0 && !Auditor::is_on(job, layout.plan.target))
    log_.line("note     there are no audits, since train.reproducible = false lets a GPU's bits vary");
  if (!request_.origin.empty() && !has_trained_) log_.line("from     {}", request_.origin);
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
