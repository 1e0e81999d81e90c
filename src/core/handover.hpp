#pragma once

namespace lockstep {

// How the learning rate goes on from where an earlier schedule left it.
struct Handover {
  double at = -1;  // in the schedule's updates or samples; negative: the schedule holds as it is written
  double rate = 0;
  // The share of its shape from which the decay goes on. Negative: the rate moves to the schedule instead.
  double gone = -1;

  bool operator==(const Handover&) const = default;
};

}  // namespace lockstep
