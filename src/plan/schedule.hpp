#pragma once

#include <variant>
#include <vector>

#include "comm/pipe.hpp"
#include "model/unit.hpp"
#include "plan/job.hpp"
#include "plan/memory_plan.hpp"

namespace lockstep::plan {

// What a rank does with one micro-batch, and the workspace that each action uses.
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
// A unit's forward or backward pass. The slots that it does not need are empty.
struct Compute {
  const model::Unit* unit;
  bool backward;
  Slot input, output, saved, scratch, d_output, d_input;
  bool adds_to_tied = false;
  Index tied_bytes = 0;  // at the end of d_output and d_input

  // For a step and for its forecast. `pass` comes without memory; at(Slot) says where that is.
  void run(model::Pass pass, const auto& at, bool has_micro_batch = true) const {
    pass.input = at(input);
    pass.output = at(output);
    pass.saved = at(saved);
    pass.scratch = at(scratch);
    pass.d_output = at(d_output);
    pass.d_input = at(d_input);
    pass.adds_to_tied = adds_to_tied;
    if (!has_micro_batch) return unit->serve(pass, backward);
    if (tied_bytes > 0) pass.tied_rows = pass_tied_rows_on(pass);
    backward ? unit->backward(pass) : unit->forward(pass);
  }
  Memory pass_tied_rows_on(const model::Pass& pass) const;
};
struct FetchSum {
  GroupId group;
  Slot sum;
};
struct ReleaseSum {
  GroupId group;
};
struct BeginGradient {
  GroupId group;
  Slot gradient;
};
struct SendGradient {
  GroupId group;
  Slot message, sum;
};
struct FinishGradient {
  GroupId group;
};
struct Send {
  comm::Direction direction;
  Slot bytes;
};
struct AwaitSent {
  comm::Direction direction;
};
struct Receive {
  comm::Direction direction;
  Slot bytes;
};
struct JoinTied {
  GroupId group;
  Slot message;
};

}  // namespace action

using Action =
    std::variant<action::Prefetch, action::Acquire, action::Release, action::Compute, action::FetchSum,
                 action::ReleaseSum, action::BeginGradient, action::SendGradient, action::FinishGradient,
                 action::Send, action::AwaitSent, action::Receive, action::JoinTied>;

// A step is a row of ticks, and then the closing. Tick t runs round t forward, and round t - lag backward,
// as far as those exist. The lag is the number of later stages, which makes a pipeline's schedule one
// forward, one backward. The actions are the same on all ranks of a stage; only the sizes differ.
struct Schedule {
  Index lag = 0;
  std::vector<Action> forward, backward, closing;
  MemoryPlan::Slot update;  // for the update that follows the last round
  MemoryPlan memory;
};

// They read the plan's model, stage, sharding and reducer.
struct Plan;
Schedule schedule_training(const Plan& plan, Recompute recompute);
Schedule schedule_evaluation(const Plan& plan);

}  // namespace lockstep::plan
