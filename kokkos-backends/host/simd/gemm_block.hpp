#pragma once

#include "host/simd/slices.hpp"
#include "ops/operands.hpp"

namespace lockstep::host::HWY_NAMESPACE {

// One thread's work on these rows and columns of a product.
void multiply_block(const ops::Product& product, const Multiplier& multiplier, Range rows, Range cols,
                    float* scratch);

}  // namespace lockstep::host::HWY_NAMESPACE
