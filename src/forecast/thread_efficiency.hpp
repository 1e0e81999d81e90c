#pragma once

#include "ops/recurrence.hpp"

// A CPU kernel's time on one thread, over its time on `threads` times their number. It is worked out from how
// the kernel is cut into tasks, for cores that are equally fast and each keep their share of the memory's
// bandwidth.
namespace lockstep::forecast {

double thread_efficiency(const ops::Product& product, Index threads);
// Of either pass.
double thread_efficiency(const ops::Attention& attention, Index threads);
// Of a pass through the chunks in turn.
double thread_efficiency(const ops::DeltaRule& rule, Index threads);
// Of a pass over so many tokens, such as a norm.
double thread_efficiency(Index rows, Index threads);

}  // namespace lockstep::forecast
