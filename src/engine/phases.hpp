#pragma once

#include <array>
#include <string_view>

#include "core/stopwatch.hpp"
#include "ops/device.hpp"

namespace lockstep::engine {

// Waiting for a slower rank counts as the communication that it happens in.
enum class Phase { data, forward, backward, gather, reduce, pipeline, update, audit, validate, save, other };

constexpr std::array<std::string_view, 11> kPhaseNames = {"data",     "forward",  "backward", "gather",
                                                          "reduce",   "pipeline", "update",   "audit",
                                                          "validate", "save",     "other"};

using PhaseSeconds = std::array<double, kPhaseNames.size()>;

// Where this rank's time has gone since the clock was made.
class PhaseClock {
 public:
  // Within another phase, the time stays that phase's.
  template <class Work>
  void time(Phase phase, const Work& work) {
    const ops::Region region(kPhaseNames[static_cast<int>(phase)].data());
    if (timing_) return work();
    timing_ = true;
    const Stopwatch watch;
    work();
    seconds_[static_cast<int>(phase)] += watch.seconds();
    timing_ = false;
  }

  PhaseSeconds seconds() const {
    PhaseSeconds seconds = seconds_;
    double unaccounted = total_.seconds();
    for (const double phase : seconds_) unaccounted -= phase;
    seconds[static_cast<int>(Phase::other)] = unaccounted;
    return seconds;
  }

 private:
  Stopwatch total_;
  PhaseSeconds seconds_{};
  bool timing_ = false;
};

}  // namespace lockstep::engine
