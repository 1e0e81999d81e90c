#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "core/view.hpp"
#include "model/parameter.hpp"
#include "ops/device.hpp"

namespace lockstep::train {

// Writes row-major elements of a saved model's parameter into host memory.
using ReadWeights =
    std::function<void(const std::string& name, Range elements, Precision precision, std::byte* to)>;

// Brings some of the elements that this rank holds into the kernels' memory, a piece at a time.
inline void load_weights(const ReadWeights& read, const model::Parameter& parameter, Range elements,
                         Precision precision, Memory to) {
  constexpr Index kPiece = Index{1} << 21;
  const Index bytes = bytes_per_element(precision);
  std::vector<std::byte> buffer(std::min(kPiece, elements.size()) * bytes);
  for (Index number = 0; number < ceil_div(elements.size(), kPiece); ++number) {
    const Range piece = piece_of(elements.size(), kPiece, number);
    const Index start = elements.begin + piece.begin;
    parameter.held.for_each_run({start, start + piece.size()}, [&](Range run, Index first) {
      read(parameter.name, {first, first + run.size()}, precision, &buffer[(run.begin - start) * bytes]);
    });
    ops::copy_to_device(buffer.data(), to.slice({piece.begin * bytes, piece.end * bytes}));
  }
}

}  // namespace lockstep::train
