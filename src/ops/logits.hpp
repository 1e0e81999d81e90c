#pragma once

#include <cmath>
#include <cstdint>

#include "core/view.hpp"

// The loss over a vocabulary that is divided among ranks.
namespace lockstep::ops {

// All that the loss needs to know of some of a token's logits.
struct LogitSummary {
  float largest;
  float sum;        // of exp(logit - largest)
  float at_target;  // the target's logit, or 0 if it is not among them
};

// One rank's columns of the logits.
struct LogitPart {
  Tensor logits;  // [tokens, the part's ids]
  Index first_id;
  Vector<const std::int32_t> targets;  // [tokens]
};

// Of all of a token's logits.    parts: [parts, tokens]
LOCKSTEP_KERNEL_FUNCTION LogitSummary join_summaries(Matrix<const LogitSummary> parts, Index token) {
  LogitSummary whole{parts(0, token).largest, 0, 0};
  for (Index part = 1; part < parts.rows; ++part)
    whole.largest = std::fmax(whole.largest, parts(part, token).largest);
  for (Index part = 0; part < parts.rows; ++part) {
    const LogitSummary& summary = parts(part, token);
    whole.sum += summary.sum * std::exp(summary.largest - whole.largest);
    whole.at_target += summary.at_target;
  }
  return whole;
}

LOCKSTEP_KERNEL_FUNCTION float loss_of(const LogitSummary& whole) {
  return std::log(whole.sum) + (whole.largest - whole.at_target);
}

}  // namespace lockstep::ops
