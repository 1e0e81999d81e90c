#include <filesystem>

#include "input/sections.hpp"
#include "ops/kernels.hpp"

namespace lockstep::input {
namespace {

Words instruction_sets() {
  Words words = {"auto"};
  words.insert(words.end(), ops::kInstructionSetNames.rbegin(), ops::kInstructionSetNames.rend());
  return words;
}

Default named_after(const std::string& file_name) {
  return {Default::Kind::computed, "runs/ and the input's name without its extension",
          [&file_name] { return "runs/" + std::filesystem::path(file_name).stem().string(); }};
}

}  // namespace

std::vector<Key> run_keys(Targets& targets) {
  using enum OnResume;
  RunSettings& run = targets.job.run;

  // clang-format off
  return {
    {"run.dir", path(run.dir), named_after(targets.file_name), free,
     "The directory that the run writes to, and resumes from."},
    {"run.log_every", count(run.log_every, 1, kMostSteps), is("100"), free,
     "Steps between progress lines; metrics.csv has every step."},
    {"run.log_format", choice(run.log_format, {"lockstep", "megatron", "megatron-deepspeed"}), is("lockstep"), free,
     "Whose progress lines to print. megatron-deepspeed has no gradient norm, as under DeepSpeed without a pipeline."},
    {"run.log_timers", flag(run.log_timers), is("false"), free,
     "Print DeepSpeed's timer line after each step."},
    {"run.deepspeed_log_every", count(run.deepspeed_log_every, 1, kMostSteps), unset(), free,
     "Steps between DeepSpeed's own progress lines; with it, each overflow has a line too."},
    {"run.tensorboard_every", count(run.tensorboard_every, 0, kMostSteps), is("1"), free,
     "Steps between the points of TensorBoard's training series; 0: no event files."},
    {"run.tensorboard_dir", path(run.tensorboard_dir), unset("tensorboard in run.dir"), free,
     "Where the event files go."},
    {"run.monitor_tensorboard_dir", path(run.monitor_tensorboard_dir), unset(), free,
     "A directory for DeepSpeed's Train/Samples series, as event files."},
    {"run.monitor_csv_dir", path(run.monitor_csv_dir), unset(), free,
     "A directory for the same series, as CSV files."},
    {"run.save", flag(run.save), is("true"), free,
     "With false, no checkpoint is written, not even when stopping."},
    {"run.save_every", count(run.save_every, 0, kMostSteps), is("10000"), free,
     "Steps between checkpoints; 0: only by the clock, and when stopping."},
    {"run.save_interval", duration_or_never(run.save_interval), unset("100 times what a save takes, and at least 1m"), free,
     "The longest time without a checkpoint; 0: no limit."},
    {"run.keep", count(run.keep, 1, kMostSteps), unset("what the run has had, and at first 3"), free,
     "How many of the newest checkpoints are kept, beside the milestones, the best and the last healthy one."},
    {"run.keep_every", count(run.keep_every, 1, kMostSteps), unset(), free,
     "Checkpoints at multiples of this step are milestones, which no later job deletes."},
    {"run.keep_best", flag(run.keep_best), is("true"), free,
     "Save and keep the checkpoint with the lowest validation loss, as best in run.dir."},
    {"run.walltime", duration(run.walltime), unset("what the scheduler says"), free,
     "Save and pause before this much time has passed, or before the scheduler ends the job if that is sooner."},
    {"run.stop_after", count(run.stop_after, 1, kMostSteps), unset(), free,
     "Save and stop once this step is done."},
    {"run.stop_every", count(run.stop_every, 1, kMostSteps), unset(), free,
     "Save and stop at each multiple of this step."},
    {"run.stop_file", path(run.stop_file), unset(), free,
     "A file that stops the run while it exists, as STOP in run.dir does."},
    {"run.hang_timeout", duration(run.hang_timeout), is("30m"), free,
     "End the job when a rank has kept the others waiting this long; 0: never."},
    {"run.audit_every", count(run.audit_every, 0, kMostSteps), unset("one audit in 500 rounds"), free,
     "Steps between audits, in which ranks repeat each other's micro-batches to find a faulty node; 0: never."},
    {"run.instruction_set", word(run.instruction_set, instruction_sets()), is("auto"), free,
     "The CPU kernels' instructions; with auto each rank takes its widest. Only bf16 runs use what amx, avx512-bf16 and neon-bf16 add, and only those three change the bits."},
    {"run.shared_memory", flag(run.shared_memory), is("true"), free,
     "Ranks on one node read each other's memory; with false, all messages go through MPI."},
    {"run.resume_from", path(run.resume_from), unset("the newest whole checkpoint in run.dir"), free,
     "A checkpoint file to resume from."},
    {"run.allow_changes", key_names(targets.allow_changes), unset(), free,
     "Guarded keys and data paths that may differ from the checkpoint's. In a file or a chain of jobs, each may change once."},
  };
  // clang-format on
}

}  // namespace lockstep::input
