#pragma once

#include <functional>
#include <memory>

#include "ops/kernels.hpp"

namespace lockstep::testing {

// The portable kernels, which show each product to `watch` first.
std::unique_ptr<ops::Kernels> watched_kernels(std::function<void(const ops::Product&)> watch);

}  // namespace lockstep::testing
