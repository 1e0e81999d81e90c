#include "plan/training_phases.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "plan/batch_sizes.hpp"

namespace lockstep::plan {

Index phase_count(const Job& job) { return std::max<Index>(std::ssize(job.phases), 1); }

Index phase_of_step(const Job& job, Index step) {
  const auto has_begun = [&](const TrainingPhase& phase) { return phase.after < step; };
  return std::max<Index>(std::ranges::count_if(job.phases, has_begun) - 1, 0);
}

Range steps_of_phase(const Job& job, Index phase) {
  const auto start_of = [&](Index which) {
    if (which == phase_count(job)) return job.train.steps;
    return which == 0 ? 0 : std::min(job.phases[which].after, job.train.steps);
  };
  return {start_of(phase), start_of(phase + 1)};
}

Job in_phase(Job job, Index phase) {
  if (job.phases.empty()) return job;
  const TrainingPhase& own = job.phases[phase];
  job.train.global_batch = own.global_batch;
  job.train.micro_batch = own.micro_batch;
  job.model.sequence = own.sequence;
  if (phase > 0) job.train.rampup = {};  // which has ended
  return job;
}

Index validation_sequence(const Job& job) {
  if (job.phases.empty()) return job.model.sequence;
  return std::ranges::min(job.phases, {}, &TrainingPhase::sequence).sequence;
}

Index samples_after(const Job& job, Index step, Index samples, Index end) {
  for (Index phase = 0; phase < phase_count(job); ++phase) {
    const Range steps = steps_of_phase(job, phase);
    if (const Index left = std::min(steps.end, end) - std::max(steps.begin, step); left > 0)
      samples += BatchSizes(in_phase(job, phase).train, samples).samples_in(left);
  }
  return samples;
}

std::string key_in_phase(const Job& job, Index phase, const std::string& key) {
  const bool is_data = key == job.data.training_key();
  for (; phase > 0; --phase) {
    const TrainingPhase& now = job.phases[phase];
    const TrainingPhase& before = job.phases[phase - 1];
    if ((is_data && now.data.text != before.data.text) ||
        (key == "train.global_batch" && now.global_batch != before.global_batch) ||
        (key == "train.micro_batch" && now.micro_batch != before.micro_batch) ||
        (key == "model.sequence" && now.sequence != before.sequence))
      return fmt::format("phase{}.{}", phase + 1, is_data ? "data" : key.substr(key.find('.') + 1));
  }
  return key;
}

SettingError blame_phase(const Job& job, Index phase, const SettingError& error) {
  const std::string key = key_in_phase(job, phase, error.key());
  if (phase == 0 || key.starts_with(fmt::format("phase{}.", phase + 1))) return {key, error.problem()};
  return {key, fmt::format("{} (in phase {})", error.problem(), phase + 1)};
}

}  // namespace lockstep::plan
