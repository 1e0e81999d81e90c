#pragma once

#include "host/simd/tile.hpp"
#include "host/workers.hpp"
#include "ops/operands.hpp"

// A product of a few tokens with a weight matrix, which takes as long as reading the weights does. Its bits
// are those of multiply_block, so no result depends on how many tokens are multiplied together.
namespace lockstep::host::HWY_NAMESPACE {

bool has_few_rows(const ops::Product& product, const Multiplier& multiplier);

void multiply_few_rows(const ops::Product& product, const Multiplier& multiplier, const Workers& workers);

}  // namespace lockstep::host::HWY_NAMESPACE
