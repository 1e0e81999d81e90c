#pragma once

#include <functional>

#include "model/layers/builder.hpp"
#include "model/layers/grouped_linear.hpp"

namespace lockstep::model {

// One pass's way from the sorted rows of each expert-parallel rank to the inboxes of the ranks that have
// their experts, and back. An expert takes each rank's rows in a product of their own, which is the very
// product of a rank that has all experts. For such a rank the inbox is its sorted rows, and nothing moves.
class TokenExchange {
 public:
  // Gets the pass of the rank that the rows came from, with its dropout and its term of the gradient.
  using Visit = std::function<void(const Pass& theirs, const ExpertRows& rows_in_inbox)>;

  // Collective, as are its calls. A rank without a micro-batch has no rows. The arguments must outlive it.
  TokenExchange(const Pass& pass, const ExpertParallel& parallel, const ExpertRows& rows);

  // This rank's own rows are visited while the others' travel.
  void dispatch(Tensor sorted, Tensor inbox, const Visit& visit) const;
  void combine(Tensor inbox, Tensor sorted) const;

 private:
  void visit_rank(int rank, const Visit& visit) const;

  const Pass& pass_;
  const ExpertParallel& parallel_;
  const ExpertRows& rows_;
  Matrix<const std::int32_t> counts_;  // [ranks, experts]
};

}  // namespace lockstep::model
