#include "train/replay.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "app/options.hpp"
#include "app/train.hpp"
#include "input/automatic.hpp"
#include "logging/metrics.hpp"
#include "plan/training_phases.hpp"
#include "store/checkpoint_reader.hpp"
#include "store/run_files.hpp"

namespace lockstep::app {
namespace {

constexpr std::string_view kAwaitedRecords = "the run's records";

// The command line of `lockstep replay`.
struct ReplayRequest {
  std::filesystem::path run;
  std::optional<Index> from, to;
  std::vector<std::string> overrides;
};

// The layout, and where files lie.
bool leaves_the_result(std::string_view flag) {
  if (flag.starts_with("--data.")) return flag.ends_with("path") || flag == "--data.tokenizer";
  if (flag.starts_with("--run."))
    return flag != "--run.dir" && flag != "--run.resume_from" && flag != "--run.allow_changes";
  return flag.starts_with("--zero.") || flag.starts_with("--parallel.") || flag == "--train.recompute" ||
         flag == "--model.from" || flag.ends_with(".data");
}

// Nothing if it has printed the help.
std::optional<ReplayRequest> read_replay_request(const Invocation& invocation) {
  ReplayRequest request;
  Options options(
      "replay", "RUN [--from STEP] [--to STEP] [--section.key=value ...]",
      "Computes steps of RUN again, on any layout, and compares them with its fingerprints and "
      "checkpoints.\nIt changes nothing in RUN. At a difference it names the step and the tensor, and "
      "exits with 1.\nThe keys may change the layout, or say where files now lie.");
  // clang-format off
  options.add()
    ("from", optional_value(request.from, "STEP"),
     "begin at the newest checkpoint up to this step; 0 is the run's start. By default as early as it can")
    ("to", optional_value(request.to, "STEP"), "the last step; by default the run's last");
  // clang-format on
  options.describe_gpu();
  Invocation rest = invocation;
  request.overrides = take_overrides(rest.arguments);
  const auto operands = options.parse(rest);
  if (!operands) return std::nullopt;
  if (operands->size() != 1)
    options.refuse("give one run, as in `lockstep replay runs/a --from 1000 --to 1100`");
  for (const std::string& word : request.overrides) {
    const std::string flag = word.substr(0, word.find('='));
    if (flag.starts_with("--") && !leaves_the_result(flag))
      options.refuse(
          fmt::format("{} is not about the layout, and a replay takes it from the run; remove it", flag));
  }
  request.run = operands->front();
  return request;
}

// Chooses the steps to replay, and the input that the run had for them.
class ReplayCourse {
 public:
  // Collective.
  ReplayCourse(const comm::Communicator& ranks, const ReplayRequest& request)
      : ranks_(ranks), record_{request.run} {
    read_record();
    const Index last = std::ssize(record_.fingerprints) - 1;
    to_ = request.to.value_or(last);
    if (to_ < 1 || to_ > last)
      throw InputError(fmt::format("--to {} is not a step of the run; use 1 to {}", to_, last));
    if (request.from && (*request.from < 0 || *request.from >= to_))
      throw InputError(fmt::format("--from {} is not before the last step to replay; use 0 to {}",
                                   *request.from, to_ - 1));
    // A checkpoint has the input of the job that led up to it.
    if (const auto later = record_.checkpoints.lower_bound(to_); later != record_.checkpoints.end()) {
      const store::CheckpointHeader header = header_of(later->first);
      input_ = header.input;
      changed_after_ = header.history.directory.changed_after;
    }
    choose_start(request.from);
  }

  const train::RunRecord& record() const { return record_; }
  Index from() const { return from_; }
  Index to() const { return to_; }
  const std::string& input() const { return input_; }
  std::string input_name() const { return "the input of " + record_.dir.string(); }

  // They make it a new run that has the first checkpoint for its parent, and nowhere to write. Its mesh
  // follows the ranks at hand.
  std::vector<std::string> overrides() const {
    std::vector<std::string> words = {"--run.dir=/dev/null",
                                      "--run.resume_from=", "--run.allow_changes=", "--zero.shard_ranks="};
    const Parallel mesh = parameters().job().parallel;
    if (mesh.tensor > 1) words.emplace_back("--parallel.tensor=auto");
    if (mesh.pipeline > 1) words.emplace_back("--parallel.pipeline=auto");
    if (mesh.expert > 1) words.emplace_back("--parallel.expert=auto");
    if (from_ == 0) return words;
    const input::Parameters before(header_of(from_).input, input_name(), {});
    words[1] += record_.checkpoints.at(from_).string();
    words[2] += fmt::format("{}", fmt::join(parameters().keys_changed_from(before), ","));
    return words;
  }

  // As if of a checkpoint from which the run went on to these steps.
  store::CheckpointHeader header_for_layout() const {
    store::CheckpointHeader header = from_ > 0 ? header_of(from_) : store::CheckpointHeader{};
    header.input = input_;
    return header;
  }

  // Collective. Other bits from a healthy machine would look like a fault.
  void refuse_other_bits(const plan::Machine& machine, const train::DataSources& sources,
                         const Job& job) const {
    const Parallel mesh = parameters().job().parallel;
    for (const auto& [key, size] :
         {std::pair{"parallel.tensor", mesh.tensor}, {"parallel.pipeline", mesh.pipeline}}) {
      if (input::changes_rounding(key, job, mesh, machine.target()))
        throw SettingError(key, fmt::format("has another rounding than the run's {}; remove it", size));
    }
    const auto next = record_.checkpoints.upper_bound(from_);
    if (next == record_.checkpoints.end()) return;
    const store::CheckpointHeader header = header_of(next->first);
    if (ranks_.any(!machine.has_bits_of(header.kernels), kAwaitedRecords)) {
      throw InputError(fmt::format(
          "the run had the {} kernels, whose bits the {} ones lack; replay it on such hardware, or "
          "with that --run.instruction_set",
          header.kernels, machine.kernels_name()));
    }
    const Index phase = plan::phase_of_step(job, header.step);
    if (sources[phase]->first_position(header.history.data.scanned).fingerprint() !=
        header.data_fingerprint) {
      throw SettingError(plan::key_in_phase(job, phase, job.data.training_key()),
                         "is other data than the run had; start the replay in the directory that the run was "
                         "started in, or give the data's path");
    }
  }

 private:
  input::Parameters parameters() const { return {input_, input_name(), {"--run.allow_changes="}}; }
  store::CheckpointHeader header_of(Index step) const {
    return store::CheckpointReader(ranks_, record_.checkpoints.at(step)).header();
  }

  void read_record() {
    const std::filesystem::path& run = record_.dir;
    std::vector<std::uint64_t>& fingerprints = record_.fingerprints;
    ranks_.on_root(kAwaitedRecords, [&] {
      if (!store::is_run(run))
        throw InputError(fmt::format("{} is no run; give a run directory", run.string()));
      fingerprints = logging::read_fingerprints(run / store::kMetricsFile);
      if (fingerprints.size() == 1)
        throw InputError(fmt::format("{} has no step; wait until the run has done one",
                                     (run / store::kMetricsFile).string()));
      input_ = input::read_parameter_file(run / store::kInputFile);
    });
    input_ = ranks_.broadcast(input_, 0, kAwaitedRecords);
    fingerprints.resize(ranks_.max(std::ssize(fingerprints), kAwaitedRecords));
    ranks_.broadcast(std::as_writable_bytes(std::span(fingerprints)), 0, kAwaitedRecords);

    for (const Index step : store::checkpoint_steps(ranks_, run))
      record_.checkpoints[step] = store::checkpoint_path(run, step);
    if (record_.checkpoints.empty()) return;
    const store::History history = header_of(record_.checkpoints.rbegin()->first).history;
    const store::DirectoryHistory& past = history.directory;
    changed_after_ = past.changed_after;
    rollbacks_ = past.rollbacks;
    if (!ranks_.any(!std::filesystem::is_regular_file(past.parent_checkpoint), kAwaitedRecords))
      record_.checkpoints.emplace(past.parent_step, past.parent_checkpoint);
  }

  // Why a replay that has done the step before cannot do this one.
  std::optional<std::string> find_obstacle(const Job& job, Index step) const {
    if (record_.fingerprints[step] == 0)
      return fmt::format("step {} has no fingerprint, as it is of an earlier release or of a parent run",
                         step);
    if (step <= changed_after_)
      return fmt::format("the run's settings changed after step {}", changed_after_);
    if (std::ranges::count(rollbacks_, step - 1, &store::Rollback::to) > 0)
      return fmt::format("the run skipped the batches of a loss spike before step {}", step);
    if (step > 1 && plan::phase_of_step(job, step) != plan::phase_of_step(job, step - 1) &&
        !record_.checkpoints.contains(step - 1))
      return fmt::format("a phase begins after step {}, whose checkpoint is gone", step - 1);
    return std::nullopt;
  }

  void choose_start(std::optional<Index> asked) {
    const Job job = parameters().job();
    std::optional<std::string> obstacle;
    std::vector<Index> starts;  // newest first
    for (Index step = to_; step > 0 && !(obstacle = find_obstacle(job, step)); --step) {
      if (step == 1 || record_.checkpoints.contains(step - 1)) starts.push_back(step - 1);
    }
    const Index latest = asked.value_or(starts.empty() ? 0 : starts.back());
    const auto chosen = std::ranges::find_if(starts, [&](Index start) { return start <= latest; });
    if (chosen == starts.end()) {
      throw InputError(fmt::format("cannot replay {} that far back: {}; {}", record_.dir.string(),
                                   obstacle.value_or(""),
                                   starts.empty() ? "give a --to that follows a later checkpoint"
                                                  : fmt::format("use --from {} or later", starts.back())));
    }
    from_ = *chosen;
  }

  const comm::Communicator& ranks_;
  train::RunRecord record_;
  std::vector<store::Rollback> rollbacks_;
  std::string input_;
  Index changed_after_ = 0;
  Index from_ = 0;
  Index to_ = 0;
};

}  // namespace

void replay(const Invocation& invocation) {
  const std::optional<ReplayRequest> request = read_replay_request(invocation);
  if (!request) return;
  try {
    const ReplayCourse course(invocation.ranks, *request);
    std::vector<std::string> words = course.overrides();
    words.insert(words.end(), request->overrides.begin(), request->overrides.end());
    TrainingInput input = settle_input(invocation, course.input(), course.input_name(), words);
    input.keeps_bits_of = course.header_for_layout();
    run_training(invocation, std::move(input),
                 [&](const comm::Communicator& ranks, const plan::Machine& machine,
                     const train::DataSources& sources, const train::Request& job, const Log& log) {
                   course.refuse_other_bits(machine, sources, job.job);
                   train::replay(ranks, machine, sources, job, course.record(), course.from(), course.to(),
                                 log);
                 });
  } catch (const store::Damage& damage) {
    throw InputError(fmt::format("a checkpoint is damaged: {}; `lockstep inspect {}` says which",
                                 damage.what(), request->run.string()));
  }
}

}  // namespace lockstep::app
