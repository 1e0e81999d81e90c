#include "model/layers/linear_shard.hpp"

#include <numeric>
#include <utility>

namespace lockstep::model {

Parameter sharded_parameter(std::string name, std::vector<Index> shape, Initial initial,
                            const LinearShard& shard) {
  Parameter parameter{std::move(name), std::move(shape), initial};
  const Index out = parameter.shape.front();
  const Index in = parameter.whole_size() / std::max<Index>(out, 1);
  std::vector<Range> rows;
  for (const Share& share : shard.outputs) {
    rows.push_back(share.held);
    parameter.block = std::gcd(parameter.block, share.alignment * in);
  }
  if (rows.empty()) rows.push_back({0, out});
  if (shard.inputs) parameter.block = shard.inputs->alignment;
  const Selection held(std::move(rows), shard.inputs ? shard.inputs->held : Range{0, in}, in);
  if (held.rows() < out || held.cols() < in) parameter.held = held;
  if (shard.inputs || !shard.outputs.empty()) parameter.axis = Axis::tensor;
  return parameter;
}

void add_term(ops::Product& product, ConstTensor a, ConstTensor b, std::span<const Share> shares) {
  const auto add = [&](Range depth, Index grain) {
    const ops::ProductTerm term{a.slice_cols(depth), ops::plain(b.slice_rows(depth)), grain};
    if (product.a.matrix.cols > 0) return product.more.add(term);
    product.a = ops::plain(term.a);
    product.b = term.b;
    product.parts.grain = grain;
  };
  if (shares.empty()) add({0, a.cols}, ops::kUncut);
  for (Index first = 0; const Share& share : shares) {
    add({first, first + share.held.size()}, share.grain);
    first += share.held.size();
  }
}

}  // namespace lockstep::model
