#include "comm/protocol/arithmetic.hpp"

#include <algorithm>

namespace lockstep::comm {

void Arithmetic::add_terms(const Terms& terms, Index first, bool accumulate, Vector<float> sum,
                           Vector<float> block_squares) const {
  constexpr Index kPerCall = std::tuple_size_v<decltype(ops::OrderedSum::terms)>;
  const Index count = std::ssize(terms.rows);
  const Index length = count <= kPerCall ? sum.size : cached_elements();
  for (Index begin = 0; begin < sum.size; begin += length) {
    const Range piece{begin, std::min(begin + length, sum.size)};
    const Index offset = (first + begin) * bytes_per_element(terms.precision);
    for (Index done = 0; done < count; done += kPerCall) {
      ops::OrderedSum call{.accumulate = accumulate || done > 0, .sum = sum.slice(piece)};
      for (Index term = 0; term < kPerCall; ++term) {
        const bool exists = done + term < count;
        call.terms[term] = {exists ? terms.rows[done + term] + offset : nullptr, terms.precision,
                            exists ? 1 : 0, piece.size(), piece.size()};
      }
      if (done + kPerCall >= count && !block_squares.empty())
        call.block_squares = block_squares.slice({begin / ops::kBlock, ceil_div(piece.end, ops::kBlock)});
      ordered_sum(call);
    }
  }
}

void Arithmetic::finish(const ReduceScatter& op, const Terms& terms, bool accumulate) const {
  if (op.tensors.empty()) return add_terms(terms, 0, accumulate, op.sum);
  Range blocks;
  for (const Range tensor : op.tensors) {
    blocks = {blocks.end, blocks.end + ceil_div(tensor.size(), ops::kBlock)};
    add_terms(terms, tensor.begin, accumulate, op.sum.slice(tensor),
              op.block_squares.empty() ? Vector<float>{} : op.block_squares.slice(blocks));
  }
}

}  // namespace lockstep::comm
