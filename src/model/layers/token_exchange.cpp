#include "model/layers/token_exchange.hpp"

#include <span>

#include "comm/all_to_all.hpp"

namespace lockstep::model {

TokenExchange::TokenExchange(const Pass& pass, const ExpertParallel& parallel, const ExpertRows& rows)
    : pass_(pass), parallel_(parallel), rows_(rows) {
  if (parallel.ranks == 1) return;
  std::array<std::int32_t, ops::kMostExperts> counts{};
  for (const auto& [expert, own] : std::span(rows.groups).first(rows.count))
    counts[expert] = static_cast<std::int32_t>(own.size());
  counts_ = pass.expert_peers->announce(std::span(counts).first(parallel.experts));
}

void TokenExchange::visit_rank(int rank, const Visit& visit) const {
  const Range held = parallel_.held();
  ExpertRows rows;
  for (int before = 0; before < rank; ++before) {
    for (Index expert = held.begin; expert < held.end; ++expert) rows.first += counts_(before, expert);
  }
  for (Index expert = held.begin; expert < held.end; ++expert) rows.add(expert, counts_(rank, expert));
  if (rows.count == 0) return;
  const MicroBatch batch{
      .first_sample = pass_.batch.first_sample + (rank - parallel_.rank) * parallel_.samples,
      .training = pass_.batch.training};
  visit({.kernels = pass_.kernels,
         .batch = batch,
         .weights = pass_.weights,
         .gradients = pass_.gradients_from(rank),
         .peers = pass_.peers,
         .adapter_scratch = pass_.adapter_scratch},
        rows);
}

void TokenExchange::dispatch(Tensor sorted, Tensor inbox, const Visit& visit) const {
  if (parallel_.ranks == 1) return visit(pass_, rows_);
  pass_.expert_peers->dispatch(sorted, inbox);
  visit_rank(parallel_.rank, visit);
  pass_.expert_peers->wait();
  for (int rank = 0; rank < parallel_.ranks; ++rank) {
    if (rank != parallel_.rank) visit_rank(rank, visit);
  }
}

void TokenExchange::combine(Tensor inbox, Tensor sorted) const {
  if (parallel_.ranks == 1) return;
  pass_.expert_peers->combine(inbox, sorted);
  pass_.expert_peers->wait();
}

}  // namespace lockstep::model
