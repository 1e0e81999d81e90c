#pragma once

#include "model/settings.hpp"
#include "model/unit.hpp"

namespace lockstep::model {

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
