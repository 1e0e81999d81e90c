#pragma once

#include <string_view>

#include "forecast/rates.hpp"
#include "ops/kernels.hpp"

// The rates of this process's own kernels, on all its threads. Each is timed for about `seconds`.
namespace lockstep::forecast {

// Bytes a second, over vectors of `bytes` in all.
double measure_memory(const ops::Kernels& kernels, Index bytes, double seconds);

// Sets flops, attention_flops and kernel_latency. `bandwidth` is the result of the above.
void measure_kernels(const ops::Kernels& kernels, Precision precision, double bandwidth, double seconds,
                     Rates& rates);

// All of those in a tenth of a second or two, on one core, for a plan that has no better rates. It starts the
// Device itself.
Measured probe_this_host(Precision precision, std::string_view instruction_set);

}  // namespace lockstep::forecast
