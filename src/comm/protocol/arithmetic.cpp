#include "comm/protocol/arithmetic.hpp"

#include <algorithm>

namespace lockstep::comm {

void Arithmetic::add_terms(const Terms& terms, Index first, Vector<float> sum) const {
  constexpr Index kPerCall = std::tuple_size_v<decltype(ops::OrderedSum::terms)>;
  const Index count = std::ssize(terms.rows);
  const Index length = count <= kPerCall ? sum.size : cached_elements();
  for (Index begin = 0; begin < sum.size; begin += length) {
    const Range piece{begin, std::min(begin + length, sum.size)};
    const Index offset = (first + begin) * bytes_per_element(terms.precision);
    for (Index done = 0; done < count; done += kPerCall) {
      ops::OrderedSum call{.accumulate = done > 0, .sum = sum.slice(piece)};
      for (Index term = 0; term < std::min(kPerCall, count - done); ++term)
        call.terms[term] = {terms.rows[done + term] + offset, terms.precision, 1, piece.size(), piece.size()};
      ordered_sum(call);
    }
  }
}

}  // namespace lockstep::comm
