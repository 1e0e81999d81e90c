#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "input/automatic.hpp"
#include "input/inheritance.hpp"
#include "input/keys.hpp"
#include "input/parameters.hpp"
#include "optim/optimizer.hpp"
#include "plan/training_phases.hpp"

namespace lockstep::input {
namespace {

std::string note_on_length(Index before, Index now, Index step) {
  if (now <= step) {
    return fmt::format("train.steps was {} and is now {}, which the run has reached: it is at step {}",
                       before, now, step);
  }
  return fmt::format("train.steps was {} and is now {}: this {} the run, which goes on from step {}", before,
                     now, now > before ? "extends" : "shortens", step);
}

// What a new train.steps does to the learning rate, where optimizer.decay_steps is the same or follows it.
std::string note_on_schedule(const Job& before, const Job& now) {
  const Index old_end = before.optimizer.decay_steps;
  const Index new_end = now.optimizer.decay_steps;
  if (new_end == old_end) {
    return fmt::format("the schedule is unchanged: its decay ends at step {} (optimizer.decay_steps)",
                       new_end);
  }
  return fmt::format(
      "optimizer.decay_steps follows train.steps: the learning rate moves to a schedule whose decay ends at "
      "step {1}, not {0}; to keep the old schedule, pass --optimizer.decay_steps={0}",
      old_end, new_end);
}

std::string value_or_none(const Setting& setting) { return setting.value.empty() ? "none" : setting.value; }

// A flag of pretrain_gpt may count in other units than the key that it sets.
std::string describe_change(const Setting& before, const Setting& now) {
  std::string given = now.citation;
  if (now.value.empty()) {
    given += " is not given";
  } else if (given.find(now.name) == std::string::npos) {
    given += fmt::format(" ({} = {})", now.name, now.value);
  }
  return fmt::format("{}, but the checkpoint has {}", given, value_or_none(before));
}

// No permission helps here, as the checkpoint lacks what the new rule would go on from.
void check_moments(const optim::Settings& before, const optim::Settings& now, const std::string& change,
                   Index step) {
  if (std::ranges::equal(optim::moment_names(before), optim::moment_names(now))) return;
  throw InputError(fmt::format(
      "the run cannot resume from step {} with an optimizer that keeps other moments:\n  {}\n"
      "Restore the checkpoint's value, or start from its weights with model.from, in another run.dir.",
      step, change));
}

std::string refusal(const std::vector<std::string>& changes, const std::vector<std::string_view>& to_allow,
                    bool reshapes, Index step) {
  std::string message = fmt::format(
      "the run cannot resume from step {} with settings that change its result:\n  {}\n"
      "Restore the checkpoint's values, or start a new run in another run.dir.",
      step, fmt::join(changes, "\n  "));
  if (!reshapes) {
    message += fmt::format(" If the change is meant, pass --run.allow_changes={}", fmt::join(to_allow, ","));
  }
  return message;
}

}  // namespace

train::Resumption Parameters::check_resume(const train::Past& past, ops::Target target) const {
  const Index step = past.step;
  Parameters saved(past.input, "the checkpoint's input", {});
  saved.settle_steps(past.planned_steps);
  // A file is read by every later job too, where a command line is typed for one.
  const bool stands = std::ranges::find(settings_, "run.allow_changes", &Setting::name)
                          ->citation.starts_with(file_name_ + ':');
  std::vector<std::string> spent = past.spent_permissions;
  std::erase_if(spent, [&](const std::string& key) { return std::ranges::count(allow_changes_, key) == 0; });
  const auto permits = [&](std::string_view key) {
    if (std::ranges::count(allow_changes_, key) == 0) return false;
    if (!stands) return true;
    spent.emplace_back(key);
    return std::ranges::count(past.spent_permissions, key) == 0;
  };

  std::vector<std::string> notes;
  std::vector<std::string> refused;
  std::vector<std::string_view> to_allow(allow_changes_.begin(), allow_changes_.end());
  bool reshapes = false;
  bool has_new_schedule = false;

  for (std::size_t index = 0; index < settings_.size(); ++index) {
    const Setting& before = saved.settings_[index];
    const Setting& now = settings_[index];
    const bool is_fixed = shapes_tensors(now, job_.model);
    // A value that follows another key, then as now, is judged with that key, unless only it shapes a tensor.
    const bool follows =
        !before.follows.empty() && !now.follows.empty() && is_fixed == (now.on_resume == OnResume::fixed);
    if (now.value == before.value || now.on_resume == OnResume::free || follows) continue;
    if (now.name == "optimizer.type" || now.name == "optimizer.momentum")
      check_moments(saved.job_.optimizer, job_.optimizer, describe_change(before, now), step);
    if (phase_of_key(now.name) >
        std::max(plan::phase_of_step(saved.job_, step), plan::phase_of_step(job_, step))) {
      notes.push_back(fmt::format("{} changes from {} to {}, before that phase begins", now.name,
                                  value_or_none(before), value_or_none(now)));
    } else if (now.on_resume == OnResume::noted) {
      if (!changes_rounding(now.name, job_, saved.job_.parallel, target)) continue;
      notes.push_back(fmt::format(
          "{} changes from {} to {} after step {}, so the rounding will differ from an unbroken run's",
          now.name, before.value, now.value, step));
    } else if (!is_fixed && permits(now.name)) {
      notes.push_back(fmt::format("{} changes from {} to {} after step {}, as run.allow_changes permits",
                                  now.name, value_or_none(before), value_or_none(now), step));
      has_new_schedule |= now.name == "optimizer.decay_steps" || now.name == "optimizer.cooldown_steps";
    } else {
      refused.push_back(describe_change(before, now));
      if (std::ranges::count(to_allow, now.name) == 0) to_allow.push_back(now.name);
      reshapes |= is_fixed;
    }
  }
  for (const train::DataChange& change : past.data_changes) {
    if (permits(change.key)) {
      notes.push_back(fmt::format("the data changes after step {}, as run.allow_changes permits: {} {}", step,
                                  change.key, change.finding));
      continue;
    }
    refused.push_back(fmt::format("{} {}", std::ranges::find(settings_, change.key, &Setting::name)->citation,
                                  change.finding));
    if (std::ranges::count(to_allow, change.key) == 0) to_allow.push_back(change.key);
  }
  if (!refused.empty()) throw InputError(refusal(refused, to_allow, reshapes, step));

  const TrainSettings& train = job_.train;
  const bool same_length = (train.epochs || train.samples) && train.epochs == saved.job_.train.epochs &&
                           train.samples == saved.job_.train.samples;
  if (const Index before = saved.job_.train.steps; same_length && train.steps != before) {
    notes.push_back(fmt::format("the run's {} now end at step {}, not {}",
                                train.epochs ? "epochs" : "samples", train.steps, before));
  } else if (train.steps != before) {
    notes.push_back(note_on_length(before, job_.train.steps, step));
    const bool decays = job_.optimizer.schedule != optim::Decay::constant && !job_.optimizer.decay_samples;
    if (decays && job_.train.steps > step && !has_new_schedule)
      notes.push_back(note_on_schedule(saved.job_, job_));
  }
  return {notes, spent};
}

std::vector<std::string_view> Parameters::keys_changed_from(const Parameters& before) const {
  std::vector<std::string_view> names;
  for (std::size_t index = 0; index < settings_.size(); ++index) {
    const Setting& now = settings_[index];
    // The data's paths are free, but what they hold is not.
    const bool is_data =
        now.on_resume == OnResume::free && (now.name.starts_with("data.") || now.name.ends_with(".data"));
    if ((is_data || now.on_resume == OnResume::guarded) && now.value != before.settings_[index].value)
      names.push_back(now.name);
  }
  return names;
}

}  // namespace lockstep::input
