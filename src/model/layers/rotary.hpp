#pragma once

#include <vector>

#include "model/settings.hpp"
#include "model/unit.hpp"

namespace lockstep::model {

// By how much the scaling divides each pair's frequency, in a sequence within the original context.
std::vector<double> rotary_divisors(const Settings& settings);

// Rotary positions. It does nothing in a model whose positions are learned.
class Rotary {
 public:
  explicit Rotary(const Settings& settings);

  // In place.    x: [tokens, any number of heads * head size]
  void forward(const Pass& pass, Tensor x) const { turn(pass, x, false); }
  void backward(const Pass& pass, Tensor d_x) const { turn(pass, d_x, true); }

 private:
  void turn(const Pass& pass, Tensor x, bool backwards) const;

  ops::Rotation rotation_;
};

}  // namespace lockstep::model
