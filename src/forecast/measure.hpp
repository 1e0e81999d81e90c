#pragma once

#include <string_view>

#include "comm/communicator.hpp"
#include "forecast/rates.hpp"
#include "ops/kernels.hpp"

// The rates of this process's own kernels, on all its threads.
namespace lockstep::forecast {

struct Timing {
  double seconds;
  // They meet after each call, as the ranks of a run do. Without any, only the time counts that this thread
  // has had, so that the host may be busy with other things.
  const comm::Communicator* ranks = nullptr;

  Timing part(double share) const { return {share * seconds, ranks}; }
};

// Bytes a second, over vectors of `bytes` in all.
double measure_memory(const ops::Kernels& kernels, Index bytes, Timing timing);

// Sets flops, attention_flops and kernel_latency. `bandwidth` is the result of the above.
void measure_kernels(const ops::Kernels& kernels, Precision precision, double bandwidth, Timing timing,
                     Rates& rates);

// All of those in a tenth of a second or two, on one core, for a plan that has no better rates. It starts the
// Device itself.
Measured probe_this_host(Precision precision, std::string_view instruction_set);

}  // namespace lockstep::forecast
