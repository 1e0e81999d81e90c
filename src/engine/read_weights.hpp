#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "core/view.hpp"
#include "model/parameter.hpp"
#include "zero/storage.hpp"

namespace lockstep::engine {

// Writes some of the elements that this rank holds of a parameter, from a saved model into host memory.
using ReadWeights = std::function<void(const model::Parameter& parameter, Range elements, Precision precision,
                                       std::byte* to)>;

// Brings them into their tier, a piece at a time.
inline void load_weights(const ReadWeights& read, const model::Parameter& parameter, Range elements,
                         Precision precision, const zero::Extent& to) {
  constexpr Index kPiece = Index{1} << 21;
  const Index bytes = bytes_per_element(precision);
  std::vector<std::byte> buffer(std::min(kPiece, elements.size()) * bytes);
  for (Index number = 0; number < ceil_div(elements.size(), kPiece); ++number) {
    const Range piece = piece_of(elements.size(), kPiece, number);
    read(parameter, {elements.begin + piece.begin, elements.begin + piece.end}, precision, buffer.data());
    to.slice({piece.begin * bytes, piece.end * bytes}).write(buffer.data());
  }
}

}  // namespace lockstep::engine
