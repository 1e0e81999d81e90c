#pragma once

#include <memory>

#include "forecast/rates.hpp"
#include "ops/kernels.hpp"

namespace lockstep::forecast {

// Kernels that compute nothing and touch no operand. Each adds to `seconds` the time that its shapes would
// take, so a unit's own code says what the unit costs. The last two arguments must outlive the result.
std::unique_ptr<ops::Kernels> make_kernel_clock(const Cluster& cluster, const Rates& rates, double& seconds);

}  // namespace lockstep::forecast
