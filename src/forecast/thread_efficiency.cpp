#include "forecast/thread_efficiency.hpp"

#include <algorithm>

#include "ops/cpu_tasks.hpp"

namespace lockstep::forecast {

// For AVX-512's tiles, which are the widest. The largest block sets the pace, as if nobody helped with it.
double thread_efficiency(const ops::Product& product, Index threads) {
  if (product.out.empty()) return 1;
  const auto cost = [&](Index count) { return ops::choose_grid(product, 6, 64, count).cost; };
  return std::min(1.0, 1.0 * cost(1) / (cost(threads) * threads));
}

// In mean strips. A strip's work grows with its position, up to twice the mean, and the other threads wait
// for about half a strip at the end.
double thread_efficiency(const ops::Attention& attention, Index threads) {
  const double strips =
      attention.samples() * attention.heads * ceil_div(attention.sequence, ops::kQueryStrip);
  const double longest = attention.sequence > ops::kQueryStrip ? 2 : 1;
  const double time = std::max(strips / threads + 0.5 * (threads - 1) / threads, std::min(longest, strips));
  return strips / threads / time;
}

// About a quarter of a head's work is repeated by each of its strips.
double thread_efficiency(const ops::DeltaRule& rule, Index threads) {
  const Index heads = rule.samples() * rule.shape.value_heads;
  const Index strips = ceil_div(rule.shape.value_size, rule.shape.strip_width(rule.samples(), threads));
  return 1.0 * heads / round_up(heads * strips, threads) / (0.25 + 0.75 / strips);
}

double thread_efficiency(Index rows, Index threads) {
  const Index tasks = std::max<Index>(ceil_div(rows, ops::kNormChunkRows), 1);
  return 1.0 * tasks / round_up(tasks, threads);
}

}  // namespace lockstep::forecast
