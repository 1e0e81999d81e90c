#pragma once

#include <strings.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "core/precision.hpp"
#include "data/settings.hpp"
#include "model/family.hpp"
#include "optim/settings.hpp"
#include "zero/settings.hpp"

namespace lockstep {

// By its extension, in any case.
inline bool is_json_file(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  return dot != std::string::npos && ::strcasecmp(&path[dot], ".json") == 0;
}

enum class Recompute { none, full };
enum class ObjectiveKind { next_token, dpo };

// The global batch grows from `start` in equal increments, over `samples` samples.
struct Rampup {
  std::optional<Index> start;
  Index increment{};
  Index samples{};
};

// [train]
struct TrainSettings {
  ObjectiveKind objective{};  // of a language model
  double z_loss{};
  Index steps{};
  std::optional<double> epochs;  // `steps` follows this or `samples`, if either is given
  std::optional<Index> samples;
  std::optional<Index> tokens;  // may end the run before `steps`
  Index global_batch{};
  Index micro_batch{};
  Rampup rampup;
  Precision precision{};
  optim::ScaleSettings loss_scale;
  Recompute recompute{};
  Index seed{};
  Index eval_every{};  // 0: never
  std::optional<Index> eval_batches;
  std::optional<Index> rollback_every;  // without it, a loss spike is only reported
  Index spike_steps{};
  Index rollbacks{};

  // Of an evaluation that does not take its whole set.
  Index drawn_batches() const { return eval_batches.value_or(10); }
  bool is_finished(Index steps_done, Index tokens_done) const {
    return steps_done >= steps || (tokens && tokens_done >= *tokens);
  }
};

// What holds from the step after `after` on: [phase2] and those that follow it, or else what a run begins
// with.
struct TrainingPhase {
  Index after;
  data::Source data;
  Index global_batch;
  Index micro_batch;
  Index sequence;
};

// [dpo]
struct DpoSettings {
  double beta = 1;
};

// [parallel]. The ranks that are left over are data-parallel.
struct Parallel {
  Index tensor = 1;
  Index pipeline = 1;
  Index expert = 1;  // of the data-parallel ranks
};

// megatron_deepspeed lacks the fields that Megatron cannot get from DeepSpeed's engine.
enum class LogFormat { lockstep, megatron, megatron_deepspeed };

// [run]
struct RunSettings {
  std::string dir;
  Index log_every{};
  LogFormat log_format{};
  bool log_timers{};
  std::optional<Index> deepspeed_log_every;
  Index tensorboard_every{};                             // 0: never
  std::string tensorboard_dir;                           // empty: inside `dir`
  std::string monitor_tensorboard_dir, monitor_csv_dir;  // empty: none
  bool save{};
  Index save_every{};                   // 0: never by the count of steps
  std::optional<double> save_interval;  // seconds; 0: never by the clock
  std::optional<Index> keep;
  std::optional<Index> keep_every;
  bool keep_best{};
  std::optional<double> walltime;  // seconds
  std::optional<Index> stop_after;
  std::optional<Index> stop_every;
  std::string stop_file;             // beside STOP in `dir`; empty: none
  double hang_timeout{};             // seconds; 0: wait for ever
  std::optional<Index> audit_every;  // 0: never; if absent, it follows the rounds in a step
  std::string instruction_set;       // auto, or one of ops::kInstructionSetNames
  bool shared_memory = true;
  std::string resume_from;  // a checkpoint file; empty: the newest whole one in `dir`
};

// The types in which a saved model has its tensors, by name.
using StoredTypes = std::map<std::string, Precision>;

// All that a parameter file says.
struct Job {
  model::Settings model;
  std::string model_from;  // may be empty
  data::Settings data;
  TrainSettings train;
  std::vector<TrainingPhase> phases;  // none, or all; see plan/training_phases.hpp
  DpoSettings dpo;
  optim::Settings optimizer;
  optim::RatesByPattern rates;
  zero::Settings zero;
  Parallel parallel;
  RunSettings run;
  StoredTypes stored_types;     // no key: those of model.from, or of the run's base
  bool only_evaluates = false;  // no key: all is frozen, and there is no training step

  // A config.json gives only a shape.
  bool starts_from_weights() const { return !model_from.empty() && !is_json_file(model_from); }
};

}  // namespace lockstep
