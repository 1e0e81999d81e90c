#pragma once

#include "model/unit.hpp"
#include "plan/schedule.hpp"

// A unit's calls, for a step and for its forecast. `pass` comes without memory; at(Slot) says where that is.
namespace lockstep::engine {

template <class At>
void run_pass(const plan::action::Forward& forward, model::Pass pass, const At& at) {
  pass.input = at(forward.input);
  pass.output = at(forward.output);
  pass.saved = at(forward.saved);
  pass.scratch = at(forward.scratch);
  forward.unit->forward(pass);
}

template <class At>
void run_pass(const plan::action::Backward& backward, model::Pass pass, const At& at) {
  pass.input = at(backward.input);
  pass.d_output = at(backward.d_output);
  pass.d_input = at(backward.d_input);
  pass.saved = at(backward.saved);
  pass.scratch = at(backward.scratch);
  pass.adds_to_tied = backward.adds_to_tied;
  backward.unit->backward(pass);
}

}  // namespace lockstep::engine
