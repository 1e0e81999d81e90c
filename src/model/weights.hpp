#pragma once

#include <cstddef>
#include <functional>

#include "core/quantise.hpp"
#include "model/parameter.hpp"

// From a saved model's weights to those in memory.
namespace lockstep::model {

// Writes some of the elements that this rank holds of a parameter into host memory.
using ReadWeights =
    std::function<void(const Parameter& parameter, Range elements, Precision precision, std::byte* to)>;

// That the held part takes in memory. A quantised matrix's elements are its bytes.
inline Index elements_in_memory(const Parameter& parameter) {
  return parameter.quantised ? matrix_bytes(*parameter.quantised, parameter.rows(), parameter.cols())
                             : parameter.size();
}

// Some of those.
inline void load_weights(const ReadWeights& read, const Parameter& parameter, Range elements,
                         Precision precision, std::byte* to) {
  if (!is_quantised(precision)) return read(parameter, elements, precision, to);
  const Index cols = parameter.cols();
  const auto read_rows = [&](Range rows, float* values) {
    read(parameter, {rows.begin * cols, rows.end * cols}, Precision::fp32,
         reinterpret_cast<std::byte*>(values));
  };
  quantise_matrix(precision, parameter.rows(), cols, read_rows, elements, to);
}

}  // namespace lockstep::model
