#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>

#include "core/error.hpp"
#include "input/entries.hpp"
#include "input/parameters.hpp"
#include "megatron/rules.hpp"
#include "store/run_files.hpp"

namespace lockstep::megatron {
namespace {

namespace fs = std::filesystem;

bool holds_pickles(const fs::path& directory) {
  if (fs::exists(directory / "latest_checkpointed_iteration.txt")) return true;
  std::error_code unreadable;
  for (fs::recursive_directory_iterator entry(directory, unreadable), end; entry != end;
       entry.increment(unreadable)) {
    if (entry->path().extension() == ".pt") return true;
    const std::string name = entry->path().filename();
    const bool is_upstreams = name.starts_with("global_step") || name.starts_with("iter_") ||
                              name.starts_with("mp_rank_") || name == "release";
    if (!is_upstreams) entry.disable_recursion_pending();
  }
  return false;
}

void refuse_pickles(const fs::path& directory, const std::string& citation) {
  if (directory.extension() != ".pt" && !holds_pickles(directory)) return;
  throw InputError(
      fmt::format("{} holds Megatron-DeepSpeed's .pt checkpoints, which only PyTorch can read. Convert one "
                  "to Hugging Face's "
                  "config.json and model.safetensors, as docs/megatron.md shows under \"Upstream's "
                  "checkpoints\", and pass "
                  "--load THAT_DIRECTORY --finetune with a new --save directory",
                  citation));
}

bool has_checkpoint(const fs::path& run) {
  return fs::is_directory(run) && !store::checkpoint_steps(run).empty();
}

void recall_input(Rules& rules, const fs::path& run) {
  const fs::path path = run / store::kInputFile;
  if (!fs::exists(path)) return;
  input::Targets unused;
  const std::vector<input::Key> keys = input::declare_keys(unused);
  for (const input::Entry& entry : input::read_entries(input::read_parameter_file(path), path, keys))
    rules.resumed.emplace(entry.key->name, entry.value);
}

// The checkpoint file that --load and --load-tag name; empty if there is none.
fs::path checkpoint_to_load(const Given& given, const fs::path& load) {
  if (fs::is_regular_file(load)) return load;
  const Item* tag = given.find("--load-tag");
  if (tag == nullptr)
    return has_checkpoint(load) ? store::checkpoint_path(load, store::checkpoint_steps(load).back()) : "";
  for (const Index step : store::checkpoint_steps(load)) {
    if (tag->text() == fmt::format("global_step{}", step)) return store::checkpoint_path(load, step);
  }
  tag->refuse(
      fmt::format("is not in {}; write global_stepN for a checkpoints/step-N.h5 there", load.string()));
}

// Neither need exist yet.
bool is_same_place(const fs::path& first, const fs::path& second) {
  std::error_code absent;
  const auto resolved = [&](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path), absent) / "";
  };
  return fs::equivalent(first, second, absent) || (resolved(first) == resolved(second) && !absent);
}

void translate_load(Rules& rules, const Item& load, bool resumes) {
  const Given& given = rules.given;
  Draft& draft = rules.draft;
  const fs::path directory = load.path();
  const bool is_own = is_same_place(directory, draft.job().run.dir);
  if (fs::exists(directory / "config.json") && !has_checkpoint(directory)) {
    if (is_own) load.refuse("is also --save, and a run cannot share a model's directory; give a new --save");
    if (!given.is_on("--finetune"))
      draft.note("{} holds only weights, so it implies --finetune", load.citation);
    return draft.set("model.from", directory.string(), load);
  }
  refuse_pickles(directory, load.citation);
  if (is_own && resumes && given.is_on("--finetune"))
    load.refuse("is also --save, so --finetune would overwrite the run there; give a new --save directory");
  if (is_own && resumes && given.find("--load-tag") == nullptr) return;

  const fs::path checkpoint = checkpoint_to_load(given, directory);
  if (given.is_on("--finetune") && (resumes || !checkpoint.empty())) {
    draft.set("model.from", given.find("--load-tag") != nullptr ? checkpoint.string() : directory.string(),
              load);
  } else if (!checkpoint.empty()) {
    draft.set("run.resume_from", checkpoint.string(), load);
    if (!resumes) recall_input(rules, checkpoint.parent_path().parent_path());
  } else if (!resumes) {
    if (const Item* strict = given.find("--exit-on-missing-checkpoint --finetune"))
      load.refuse(fmt::format("has no checkpoint, and {} needs one; check the path", strict->name));
    if (!is_own) {
      load.refuse(fmt::format("{}; check the path, or remove the flag to start from random weights",
                              fs::exists(directory) ? "has no checkpoint" : "does not exist"));
    }
    draft.note("{} has no checkpoint yet: the run starts from random weights", load.citation);
  }
}

// With a directory of its own, such a job can be repeated, or run beside others, as upstream's can.
void invent_directory(Draft& draft) {
  const std::time_t now = std::time(nullptr);
  draft.otherwise("run.dir",
                  fmt::format("runs/pretrain_gpt-{:%Y%m%d-%H%M%S}-{}", fmt::gmtime(now), ::getpid()));
}

void translate_monitor(Rules& rules, const std::string& block, std::string_view key) {
  const Item* enabled = rules.given.find(block + ".enabled");
  if (enabled == nullptr || !enabled->is_on()) return;
  const fs::path directory = fs::path(rules.given.text(block + ".output_path")) /
                             rules.given.text(block + ".job_name", "DeepSpeedJobName");
  rules.draft.set(key, directory.string(), *enabled);
}

}  // namespace

void Rules::translate_directories() {
  names_directory = draft.has("run.dir");
  if (!names_directory) invent_directory(draft);
  const RunSettings& run = draft.job().run;
  refuse_pickles(run.dir, draft.find("run.dir")->citation);
  const bool resumes = has_checkpoint(run.dir);
  if (resumes) recall_input(*this, run.dir);

  if (const Item* load = given.find("--load")) {
    translate_load(*this, *load, resumes);
  } else if (const Item* needs_load = given.find("--finetune --load-tag")) {
    if (!given.has_written("--load")) needs_load->refuse("needs --load; add it");
  } else if (names_directory) {
    draft.note("a resubmitted job resumes from {} without --load; upstream would start over and overwrite it",
               run.dir);
  }
  if (const Item* fresh = given.find("--no-load-optim"); fresh != nullptr && !draft.has("model.from")) {
    if (!with_deepspeed())
      fresh->refuse("is not supported: a run resumes whole; use --finetune to start anew");
    draft.note("--no-load-optim has no effect, as under DeepSpeed; --finetune starts a new optimizer");
  }
  // Upstream's users go on with a fine-tuning run by dropping --finetune, and loading what it has saved.
  if (const auto origin = resumed.find("model.from"); origin != resumed.end())
    draft.otherwise("model.from", origin->second);
}

void Rules::translate_saving() {
  const RunSettings& run = draft.job().run;
  if (!names_directory) {
    // Such a job is a test of speed or memory. Any longer one has results to lose.
    constexpr Index kLongestTrial = 100;
    const Index steps = draft.job().train.steps;
    const bool is_trial =
        std::min({steps, run.stop_every.value_or(steps), run.stop_after.value_or(steps)}) <= kLongestTrial;
    draft.otherwise("run.save", !is_trial);
    if (run.save)
      draft.note("without --save the checkpoints go to {0}; --save {0} resumes from them", run.dir);
    if (!run.save) draft.note("without --save this job has no checkpoints; the metrics go to {}", run.dir);
  }
  draft.otherwise("run.save_every", 0);
  if (run.save_every > 0 && names_directory) draft.otherwise("run.keep_every", run.save_every);
  // Scripts say "never" with a huge number.
  constexpr Index kMinutesInAYear = 365 * 24 * 60;
  if (const Item* minutes = given.find("--exit-duration-in-mins")) {
    if (minutes->count() != 0 && minutes->count() <= kMinutesInAYear)
      draft.set("run.walltime", fmt::format("{}m", minutes->count()), *minutes);
  }
}

void Rules::translate_logs() {
  const bool plain_engine = with_deepspeed() && given.is_on("--no-pipeline-parallel");
  draft.otherwise("run.log_format", plain_engine ? "megatron-deepspeed" : "megatron");
  translate_monitor(*this, "tensorboard", "run.monitor_tensorboard_dir");
  translate_monitor(*this, "csv_monitor", "run.monitor_csv_dir");
}

}  // namespace lockstep::megatron
