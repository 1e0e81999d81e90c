#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "input/automatic.hpp"
#include "input/sections.hpp"
#include "plan/batch_sizes.hpp"
#include "plan/training_phases.hpp"

namespace lockstep::input {
namespace {

constexpr std::string_view kPhasePrefix = "phase";

// `later` is the place in Targets::later_phases.
std::string name_in_phase(std::size_t later, std::string_view key) {
  return fmt::format("{}{}.{}", kPhasePrefix, later + 2, key);
}

// A Key only refers to its name.
std::string_view lasting_name(std::size_t later, std::string_view key) {
  static const std::set<std::string> names = [] {
    std::set<std::string> all;
    for (std::size_t each = 0; each < kMostLaterPhases; ++each) {
      for (const char* own : {"after", "data", "global_batch", "micro_batch", "sequence"})
        all.insert(name_in_phase(each, own));
    }
    return all;
  }();
  return *names.find(name_in_phase(later, key));
}

void check_phase_changes(const Job& job, const TrainingPhase& now, std::size_t later) {
  const bool is_image = job.model.family->data == model::DataKind::images;
  if (!is_image && job.train.objective != ObjectiveKind::dpo) return;
  const TrainingPhase& first = job.phases.front();
  if (now.data.text == first.data.text && now.sequence == first.sequence) return;
  throw SettingError(name_in_phase(later, now.sequence == first.sequence ? "data" : "sequence"),
                     is_image ? "is only for language models; remove it"
                              : "does not go with DPO, whose reference is scored before the first step; "
                                "remove it, and start a new run with model.from");
}

}  // namespace

std::vector<Key> phase_keys(Targets& targets) {
  using enum OnResume;
  std::vector<Key> keys;
  for (std::size_t later = 0; later < kMostLaterPhases; ++later) {
    GivenPhase& phase = targets.later_phases[later];
    const Default same = unset("as in the phase before");
    // clang-format off
    keys.insert(keys.end(), {
      {lasting_name(later, "after"), count(phase.after, 1, kMostSteps), unset(), guarded,
       "The step after which the second phase begins. [phase3] to [phase9] have the same keys, and all are free until their phase begins."},
      {lasting_name(later, "data"), data_source(phase.data), same, free,
       "Its training data, in place of data.path or data.train_path."},
      {lasting_name(later, "global_batch"), count(phase.global_batch, 1, kMostBatch), same, guarded,
       "Its train.global_batch."},
      {lasting_name(later, "micro_batch"), never_auto(count(phase.micro_batch, 1, kMostBatch), kChangesBits), same, guarded,
       "Its train.micro_batch."},
      {lasting_name(later, "sequence"), count(phase.sequence, 1, kMostSequence), same, guarded,
       "Its model.sequence."},
    });
    // clang-format on
  }
  return keys;
}

Index phase_of_key(std::string_view name) {
  return name.starts_with(kPhasePrefix) ? name[kPhasePrefix.size()] - '1' : 0;
}

Index longest_sequence(const Targets& targets) {
  Index longest = targets.job.model.sequence;
  for (const GivenPhase& phase : targets.later_phases)
    longest = std::max(longest, phase.sequence.value_or(0));
  return longest;
}

std::vector<TrainingPhase> phases_of(const Targets& targets) {
  const Job& job = targets.job;
  std::vector<TrainingPhase> phases = {
      {0, job.data.training_source(), job.train.global_batch, job.train.micro_batch, job.model.sequence}};
  for (std::size_t later = 0; later < kMostLaterPhases; ++later) {
    const GivenPhase& given = targets.later_phases[later];
    const std::string after = name_in_phase(later, "after");
    if (!given.after) {
      if (given.data.empty() && !given.global_batch && !given.micro_batch && !given.sequence) continue;
      throw SettingError(after, "must be given; set it to the step after which that phase begins");
    }
    if (phases.size() != later + 1)
      throw SettingError(after,
                         fmt::format("leaves out [phase{}]; number the phases in a row", phases.size() + 1));
    const TrainingPhase before = phases.back();
    if (*given.after <= before.after)
      throw SettingError(after, fmt::format("is not above {} = {}; raise it",
                                            name_in_phase(later - 1, "after"), before.after));
    phases.push_back({*given.after, given.data.empty() ? before.data : given.data,
                      given.global_batch.value_or(before.global_batch),
                      given.micro_batch.value_or(before.micro_batch),
                      given.sequence.value_or(before.sequence)});
  }
  if (phases.size() == 1) phases.clear();
  return phases;
}

void check_phases(const Job& job) {
  if (job.phases.empty()) return;
  const TrainSettings& train = job.train;
  if (train.epochs || train.samples) {
    throw SettingError(train.epochs ? "train.epochs" : "train.samples",
                       "does not go with phases, which count steps; give train.steps instead");
  }
  if (!job.run.save)
    throw SettingError("run.save", "does not go with phases, which begin at checkpoints; remove it");
  if (const plan::BatchSizes sizes(train);
      sizes.after(sizes.samples_in(job.phases[1].after)) < train.global_batch)
    throw SettingError("phase2.after",
                       "is before the batch's ramp-up ends; raise it, or lower train.rampup_samples");
  for (Index phase = 1; phase < plan::phase_count(job); ++phase) {
    check_phase_changes(job, job.phases[phase], phase - 1);
    plan::for_phase(job, phase, [](const Job& own) {
      if (own.model.family->data == model::DataKind::tokens) check_transformer(own);
      check_train(own);
    });
  }
}

}  // namespace lockstep::input
