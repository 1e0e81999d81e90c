#pragma once

#include <variant>
#include <vector>

#include "model/unit.hpp"
#include "train/memory_plan.hpp"
#include "train/settings.hpp"
#include "zero/sharding.hpp"

namespace lockstep::train {

// What a rank does with one micro-batch, and the memory that it lends for each thing.
namespace action {

using model::GroupId;
using Slot = MemoryPlan::Slot;

struct Prefetch {
  GroupId group;
  Slot weights;
};
struct Acquire {
  GroupId group;
};
struct Release {
  GroupId group;
};
struct Forward {
  const model::Unit* unit;
  Slot input, output, saved, scratch;
};
struct Backward {
  const model::Unit* unit;
  Slot input, d_output, d_input, saved, scratch;
};
struct BeginGradient {
  GroupId group;
  Slot gradient;
};
struct SendGradient {
  GroupId group;
  Slot message, inbox, sum;
};
struct FinishGradient {
  GroupId group;
};

}  // namespace action

using Action =
    std::variant<action::Prefetch, action::Acquire, action::Release, action::Forward, action::Backward,
                 action::BeginGradient, action::SendGradient, action::FinishGradient>;

// One round. The actions are the same on every rank; only the sizes differ.
struct Schedule {
  std::vector<Action> actions;
  MemoryPlan::Slot update;  // for the update that follows the last round
  MemoryPlan memory;
};

Schedule schedule_training(const model::Model& model, const zero::Sharding& sharding, Recompute recompute);
Schedule schedule_evaluation(const model::Model& model, const zero::Sharding& sharding);

}  // namespace lockstep::train
