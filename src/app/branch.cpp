#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "app/options.hpp"
#include "app/train.hpp"
#include "store/base.hpp"
#include "store/run_files.hpp"
#include "store/suspects.hpp"
#include "train/start.hpp"

namespace lockstep::app {
namespace {

constexpr std::string_view kAwaitedBranch = "the branch's files";
constexpr std::array<std::string_view, 8> kSetByCooldown = {"--train.steps",
                                                            "--train.epochs",
                                                            "--train.samples",
                                                            "--optimizer.schedule",
                                                            "--optimizer.decay_steps",
                                                            "--optimizer.decay_samples",
                                                            "--optimizer.cooldown_steps",
                                                            "--optimizer.cooldown_samples"};

// The command line of `lockstep branch`.
struct BranchRequest {
  std::string parent;
  std::filesystem::path dir;
  std::optional<Index> step, cooldown;
  bool no_train = false;
  std::vector<std::string> overrides;

  std::filesystem::path input() const { return dir / store::kBranchFile; }
  // The first line of that input, by which the same command knows its own branch.
  std::string heading() const {
    return fmt::format("# Branched from {}{}{}\n", parent, step ? fmt::format(" after step {}", *step) : "",
                       cooldown ? fmt::format(" into a cooldown of {} steps", *cooldown) : "");
  }
};

// Nothing if it has printed the help.
std::optional<BranchRequest> read_branch_request(const Invocation& invocation) {
  BranchRequest request;
  Options options(
      "branch", "RUN NEW_DIR [--step S] [--cooldown STEPS] [--section.key=value ...]",
      "Starts a run in NEW_DIR from a checkpoint of RUN, which may be running, with its moments and its "
      "place in\n"
      "the data. The keys that are given may differ from RUN's. The same command resumes the branch, and so\n"
      "does `lockstep train NEW_DIR/branch.ini`.");
  // clang-format off
  options.add()
    ("step", optional_value(request.step, "S"), "of the checkpoint; by default the newest. RUN may also be a checkpoint")
    ("cooldown", optional_value(request.cooldown, "STEPS"),
     "end after this many more steps, in which the learning rate falls to optimizer.min_lr")
    ("no-train", boost::program_options::bool_switch(&request.no_train), "only make the branch, for a job to train");
  // clang-format on
  options.describe_gpu();
  Invocation rest = invocation;
  request.overrides = take_overrides(rest.arguments);
  const auto operands = options.parse(rest);
  if (!operands) return std::nullopt;
  if (operands->size() != 2)
    options.refuse("give a run and a new directory, as in `lockstep branch runs/a runs/b --cooldown 1000`");
  if (request.cooldown && (*request.cooldown < 1 || *request.cooldown > 1'000'000'000'000))
    options.refuse(fmt::format("--cooldown {} is not from 1 to 1e12", *request.cooldown));
  for (const std::string& word : request.overrides) {
    const std::string flag = word.substr(0, word.find('='));
    if (flag == "--run.dir") options.refuse("NEW_DIR is the branch's run.dir; remove --run.dir");
    if (request.cooldown && std::ranges::count(kSetByCooldown, flag) > 0)
      options.refuse(fmt::format("--cooldown sets the length and the schedule; remove it, or {}", flag));
  }
  request.parent = operands->front();
  request.dir = operands->back();
  return request;
}

// Throws InputError if the directory holds another run.
bool is_made(const BranchRequest& request) {
  if (std::filesystem::exists(request.input())) {
    const std::string text = read_file(request.input());
    if (text.starts_with(request.heading())) return true;
    throw InputError(fmt::format("{} is another branch: `{}`; choose a new directory", request.dir.string(),
                                 text.substr(0, text.find('\n'))));
  }
  if (std::filesystem::exists(request.dir / store::kStatusFile) ||
      !store::checkpoint_steps(request.dir).empty())
    throw InputError(fmt::format("{} is a run already; choose a new directory", request.dir.string()));
  return false;
}

std::filesystem::path find_parent_checkpoint(const BranchRequest& request) {
  if (std::filesystem::is_regular_file(request.parent)) {
    if (request.step) throw InputError(fmt::format("{} is one checkpoint; remove --step", request.parent));
    return store::checkpoint_meant_by(request.parent);
  }
  if (!store::is_run(request.parent))
    throw InputError(fmt::format("{} is no run; give a run directory, or a checkpoint", request.parent));
  const std::vector<Index> steps = store::checkpoint_steps(request.parent);
  if (steps.empty())
    throw InputError(fmt::format("{} has no checkpoint; wait until it has saved one", request.parent));
  if (!request.step && store::holds_suspects(request.parent)) {
    throw InputError(fmt::format(
        "{} holds what a faulty node has had a part in; give the last --step that a replay has confirmed",
        request.parent));
  }
  if (request.step && std::ranges::count(steps, *request.step) == 0) {
    throw InputError(fmt::format("{} has no checkpoint of step {}; use one of {}", request.parent,
                                 *request.step, fmt::join(steps, ", ")));
  }
  return store::checkpoint_path(request.parent, request.step.value_or(steps.back()));
}

// The schedule counts updates, of which skipped steps have left fewer.
std::vector<std::string> cooldown_overrides(const optim::Settings& before,
                                            const store::CheckpointHeader& header, Index length) {
  return {fmt::format("--train.steps={}", header.step + length),
          "--train.tokens=",
          "--optimizer.schedule=wsd",
          "--optimizer.convention=megatron",
          "--optimizer.smooth_changes=true",
          "--optimizer.warmup_start_lr=0",
          fmt::format("--optimizer.warmup_steps={}", std::min(before.warmup_steps, header.updates)),
          "--optimizer.decay_steps=" +
              (header.updates < header.step ? std::to_string(header.updates + length) : ""),
          fmt::format("--optimizer.cooldown_steps={}", length),
          "--optimizer.warmup_samples=0",
          "--optimizer.decay_samples=",
          "--optimizer.cooldown_samples="};
}

// Throws InputError unless the run could go on with it.
std::string input_of_branch(const BranchRequest& request, const store::CheckpointHeader& header,
                            const std::filesystem::path& checkpoint) {
  const std::string name = "the input of " + request.parent;
  input::Parameters before(header.input, name, {});
  // Format 1 does not say how many steps its epochs were, so its decay counts as far from its end.
  const Index planned_steps = header.lacks_history ? 2 * header.step : header.history.planned_steps;
  before.settle_steps(planned_steps);
  optim::Settings schedule = before.job().optimizer;
  schedule.handover = header.history.handover;

  // What would stop the branch with its parent, or mix their logs.
  std::vector<std::string> words = {"--run.stop_after=", "--run.stop_file=", "--run.tensorboard_dir=",
                                    "--run.monitor_tensorboard_dir=", "--run.monitor_csv_dir="};
  const auto add = [&](const std::vector<std::string>& more) {
    words.insert(words.end(), more.begin(), more.end());
  };
  add({"--run.dir=" + request.dir.string(), "--run.resume_from=" + checkpoint.string()});
  if (request.cooldown) add(cooldown_overrides(schedule, header, *request.cooldown));
  add(request.overrides);
  const input::Parameters now(header.input, name, words);

  const optim::Settings& cooling = now.job().optimizer;
  if (const double rate = optim::learning_rate(schedule, train::progress_of(header));
      request.cooldown && rate <= cooling.min_lr && cooling.lr == schedule.lr) {
    throw InputError(
        fmt::format("after step {} the learning rate is {:.4g}, and cannot fall to optimizer.min_lr = "
                    "{}; branch from another checkpoint with --step",
                    header.step, rate, cooling.min_lr));
  }
  std::string text = request.heading() + now.effective_text();
  if (const auto changed = now.keys_changed_from(before); !changed.empty())
    text += fmt::format("\nrun.allow_changes = {}\n", fmt::join(changed, ","));
  input::Parameters(text, name, {}).check_resume({header.input, header.step, planned_steps});
  return text;
}

// The branch gets links of its own to all that it starts from, since the parent goes on deleting checkpoints.
void make_branch(const Invocation& invocation, const BranchRequest& request,
                 const std::filesystem::path& source) {
  const comm::Communicator& ranks = invocation.ranks;
  const store::CheckpointHeader header = store::CheckpointReader(ranks, source).header();
  const std::filesystem::path kept = request.dir / store::kParentFolder;
  const std::filesystem::path checkpoint = store::checkpoint_path(kept, header.step);
  const std::string text = input_of_branch(request, header, checkpoint);

  const store::RunDirectory directory(ranks, request.dir);
  ranks.on_root(kAwaitedBranch, [&] {
    std::filesystem::create_directories(checkpoint.parent_path());
    store::link_or_copy(source, checkpoint);
    const auto parent = std::filesystem::absolute(source).parent_path().parent_path();
    if (!std::filesystem::exists(request.dir / store::kFaultyNodesFile))
      store::add_faulty_nodes(
          request.dir,
          store::read_faulty_nodes(store::holds_suspects(parent) ? parent.parent_path() : parent));
    const auto reference = parent / store::kReferenceFile;
    if (std::filesystem::exists(reference)) store::link_or_copy(reference, kept / store::kReferenceFile);
  });
  if (!header.base.empty()) store::Base(ranks, source, header.base).add_to(kept);
  ranks.on_root(kAwaitedBranch, [&] { replace_file(request.input(), text); });
  invocation.log.line("Branched from {}", source.string());
}

}  // namespace

void branch(const Invocation& invocation) {
  const std::optional<BranchRequest> request = read_branch_request(invocation);
  if (!request) return;
  const comm::Communicator& ranks = invocation.ranks;
  std::string source;
  ranks.on_root(kAwaitedBranch, [&] {
    if (!is_made(*request)) source = find_parent_checkpoint(*request);
  });
  source = ranks.broadcast(source, 0, kAwaitedBranch);
  try {
    if (!source.empty()) make_branch(invocation, *request, source);
  } catch (const store::Damage& damage) {
    throw InputError(
        fmt::format("{} is damaged: {}; choose another checkpoint with --step", source, damage.what()));
  } catch (const SettingError& error) {
    throw InputError(fmt::format("{} {}", request->dir.string(), error.problem()));
  }
  if (request->no_train)
    return invocation.log.line("`lockstep train {}` trains the branch", request->input().string());
  try {
    run_training(invocation, read_input(invocation, request->input(), request->overrides));
  } catch (const InputError&) {
    // The corrected command must not find the wrong key in the branch's input.
    if (!source.empty() && ranks.is_root() && store::checkpoint_steps(request->dir).empty())
      std::filesystem::remove(request->input());
    throw;
  }
}

}  // namespace lockstep::app
