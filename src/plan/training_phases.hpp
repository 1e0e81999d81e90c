#pragma once

#include <string>

#include "core/error.hpp"
#include "plan/job.hpp"

// Job::phases, which count from 0 here. A job without any has the one phase 0.
namespace lockstep::plan {

// Also those that would begin after train.steps.
Index phase_count(const Job& job);
Index phase_of_step(const Job& job, Index step);
// Counted from 0, and within train.steps.
Range steps_of_phase(const Job& job, Index phase);

// With that phase's batch and sequence. Its `data` stays the first phase's, from which the validation is.
Job in_phase(Job job, Index phase);

// The shortest phase's, since any phase can take such samples.
Index validation_sequence(const Job& job);

// The samples that a run which is at `step` with `samples` will have had after step `end`.
Index samples_after(const Job& job, Index step, Index samples, Index end);

// The key that takes the place of `key` in a phase, as phase2.sequence may that of model.sequence.
std::string key_in_phase(const Job& job, Index phase, const std::string& key);
SettingError blame_phase(const Job& job, Index phase, const SettingError& error);

// Returns work(in_phase(job, phase)), whose errors then name the phase.
template <class Work>
auto for_phase(const Job& job, Index phase, const Work& work) {
  try {
    return work(in_phase(job, phase));
  } catch (const SettingError& error) {
    throw blame_phase(job, phase, error);
  }
}

}  // namespace lockstep::plan
