#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/layers/tensor_parallel.hpp"

namespace lockstep::model {

// The part of a linear layer that a tensor rank holds. A column-parallel layer has some outputs with their
// biases, and a row-parallel one some inputs, which yield one term of every output. By default it is all.
struct LinearShard {
  std::vector<Share> outputs;
  std::optional<Share> inputs;
};

// A tensor [outputs, inputs...], or [outputs], of which this rank holds that shard.
Parameter sharded_parameter(std::string name, std::vector<Index> shape, Initial initial,
                            const LinearShard& shard);

// Adds the term a b to a product, which may have none yet. a's columns and b's rows are those `shares`, one
// after the other, each of which is cut into parts. Without any, they are not cut.
void add_term(ops::Product& product, ConstTensor a, ConstTensor b, std::span<const Share> shares);

}  // namespace lockstep::model
