#include "app/generate_file.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include "app/generate_identity.hpp"
#include "app/generate_output.hpp"
#include "app/progress_bar.hpp"
#include "batch/stop_rules.hpp"
#include "infer/output_file.hpp"
#include "infer/prompt_file.hpp"
#include "infer/teams.hpp"
#include "store/run_files.hpp"

namespace lockstep::app {
namespace {

// What rank 0 tells the others of the prompts that are left. There are none if the job ends before it begins.
struct Work {
  Index prompts = 0;
  infer::Demand demand;
  bool has_only_strings = false;
  bool omits_null_prompts = false;
};

// Rank 0's files and clock. Without --output the rows go to stdout, and nothing pauses the job.
class FileJob {
 public:
  FileJob(const GenerateJob& job, infer::Prompting& prompting, infer::Identity identity)
      : job_(job),
        prompting_(prompting),
        prompts_(job.options.prompts.value(), prompting, job.options.encoding),
        samples_(prompting.samples.value_or(1)),
        rows_{0, prompts_.count() * samples_} {
    prompting.has_only_strings = prompts_.has_only_strings();
    prompting.omits_null_prompts = prompts_.omits_null_prompts();
    if (!job.options.output) return;
    identity["other prompts"] = fmt::format("{:016x}", prompts_.checksum());
    output_.emplace(*job.options.output, std::move(identity), rows_.end);
    rows_.begin = output_->rows();
    if (rows_.empty()) return;
    if (rows_.begin > 0) fmt::print(stderr, "Resuming after row {} of {}.\n", rows_.begin, rows_.end);
    stop_rules_.emplace(alone_,
                        batch::StopLimits{.stop_files = {output_->folder() / store::kStopFile},
                                          .walltime = job.options.walltime,
                                          .walltime_name = "--walltime"},
                        job.log);
  }

  // Nothing is written before every prompt has been found sound.
  Work check() {
    ProgressBar bar;
    const Range prompts{rows_.begin / samples_, prompts_.count()};
    const infer::Survey survey = infer::survey(prompts_, prompts.begin, prompting_, [&](Index next) {
      bar.show(prompts, next, [&](double /*seconds*/) { return counted(next, "prompt") + " checked"; });
      return batch::received_stop_signal() == 0;
    });
    if (stop_rules_) stop_ = stop_rules_->before_start();
    if (output_) output_->begin(job_.log);
    if (stop_) return {};
    if (survey.errors > 0) {
      job_.log.warning(R"({} will get an "error" in place of a reply, beginning with {})",
                       counted(survey.errors, "prompt"), survey.first_error);
    }
    prompts_.rewind(prompts.begin);
    return {prompts.size(), survey.demand, prompting_.has_only_strings, prompting_.omits_null_prompts};
  }

  infer::Coordinator coordinate(Index teams, Index batch) {
    queue_.emplace(
        infer::WorkQueue::Sizes{rows_, samples_, teams, batch}, [this] { return prompts_.next().json; },
        [this](std::string_view row) { output_ ? output_->add(row) : print_result(row); });
    // Rows on a terminal are progress enough.
    if (output_ || ::isatty(STDOUT_FILENO) == 0) bar_.emplace();
    return {*queue_, [this](double seconds) { return after_pass(seconds); }};
  }

  void end(const std::optional<infer::Outcome>& outcome) {
    bar_.reset();
    if (outcome) stop_ = outcome->stop;
    if (output_)
      output_->end(!stop_           ? store::Status::finished
                   : stop_->by_user ? store::Status::stopped
                                    : store::Status::paused);
    if (outcome) print_tally(outcome->tally, prompting_.context, job_.log);
    if (!output_) return;
    if (!stop_) {
      const Index errors = output_->errors();
      return fmt::print(stderr, "Finished: {} has all {}{}.\n", job_.options.output.value(),
                        counted(rows_.end, "row"),
                        errors > 0 ? fmt::format(R"(, {} of them with an "error")", errors) : "");
    }
    fmt::print(stderr, "{} after row {} of {}: {}. The same command goes on from there.\n",
               stop_->by_user ? "Stopped" : "Paused", output_->rows(), rows_.end, stop_->reason);
  }

 private:
  std::optional<batch::Stop> after_pass(double pass_seconds) {
    const Index finished = queue_.value().finished();
    if (bar_) {
      bar_->show(rows_, finished, [&](double seconds) {
        const double rate = static_cast<double>(finished - rows_.begin) / seconds;
        return fmt::format("{} of {} rows, {:.{}f} a second", finished, rows_.end, rate, rate < 10 ? 2 : 0);
      });
    }
    if (!output_) return std::nullopt;
    output_->flush_if_due();
    return stop_rules_.value().after_work({.step = pass_seconds}).stop;
  }

  const GenerateJob& job_;
  const infer::Prompting& prompting_;
  infer::PromptFile prompts_;
  Index samples_;
  Range rows_;  // that this job has to do
  std::optional<infer::OutputFile> output_;
  comm::Communicator alone_ = comm::Communicator::self();  // as the teams do not keep step
  std::optional<batch::StopRules> stop_rules_;
  std::optional<batch::Stop> stop_;
  std::optional<infer::WorkQueue> queue_;
  std::optional<ProgressBar> bar_;
};

}  // namespace

void answer_file(const GenerateJob& job, infer::Prompting prompting) {
  constexpr std::string_view kAwaited = "rank 0 to check the prompts";
  const infer::Identity identity = job.options.output ? identity_of(job) : infer::Identity{};
  std::optional<FileJob> root;
  Work work;
  job.ranks.on_root(kAwaited, [&] { work = root.emplace(job, prompting, identity).check(); });
  job.ranks.broadcast(std::as_writable_bytes(std::span(&work, 1)), 0, kAwaited);
  prompting.has_only_strings = work.has_only_strings;
  prompting.omits_null_prompts = work.omits_null_prompts;

  std::optional<infer::Outcome> outcome;
  if (work.prompts > 0) {
    const infer::Capacity wanted = infer::capacity_for(job.model.settings(), work.demand, job.options.batch);
    const Index teams = count_teams(job, wanted, work.prompts);
    const Replica replica(job, teams, wanted);
    const std::unique_ptr<infer::Decoder> decoder = replica.make_decoder(replica.capacity().positions);
    std::optional<infer::Coordinator> coordinator;
    if (root) coordinator.emplace(root->coordinate(teams, replica.capacity().slots));
    outcome = infer::answer_in_teams(job.ranks, replica.team(), *decoder, prompting, coordinator);
  }
  job.ranks.on_root("rank 0 to end the output", [&] { root.value().end(outcome); });
}

}  // namespace lockstep::app
