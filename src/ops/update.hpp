#pragma once

#include <cfloat>
#include <cmath>
#include <variant>

#include "core/index.hpp"
#include "core/view.hpp"
#include "ops/operands.hpp"

namespace lockstep::ops {

// The optimizers, for one element. A rule brings its `kMoments` moments up to date and returns the direction:
// the weight then moves by -lr * direction. `pull` is weight_decay * weight, which a rule adds to the
// gradient (coupled decay) or to the direction (decoupled).
//
// Every back end calls these, and their operations all round as IEEE 754 says, so an update has the same bits
// wherever it runs. They have no branches, so that the host's loops become vector code.

constexpr int kMostMoments = 2;

// A moment without a gradient decays to the least denormal and stays there, which slows some processors down
// a hundredfold.
LOCKSTEP_KERNEL_FUNCTION float without_denormal(float moment) {
  return std::fabs(moment) < FLT_MIN ? 0 : moment;
}

struct RunningMean {
  float beta, one_minus_beta;

  LOCKSTEP_KERNEL_FUNCTION float after(float mean, float value) const {
    return without_denormal(beta * mean + one_minus_beta * value);
  }
  LOCKSTEP_KERNEL_FUNCTION float after_square(float mean, float value) const {
    return without_denormal(beta * mean + one_minus_beta * value * value);
  }
};

// Loshchilov and Hutter, 2019. LAMB is this with a learning rate for each tensor.
struct AdamW {
  static constexpr int kMoments = 2;

  RunningMean first, second;
  float first_correction, second_correction;  // 1 / (1 - beta^t)
  float epsilon;

  LOCKSTEP_KERNEL_FUNCTION float without_decay(float gradient, float* moments) const {
    moments[0] = first.after(moments[0], gradient);
    moments[1] = second.after_square(moments[1], gradient);
    return moments[0] * first_correction / (std::sqrt(moments[1] * second_correction) + epsilon);
  }
  LOCKSTEP_KERNEL_FUNCTION float direction(float gradient, float pull, float* moments) const {
    return without_decay(gradient, moments) + pull;
  }
};

// Kingma and Ba, 2015.
struct Adam {
  static constexpr int kMoments = 2;

  AdamW decoupled;

  LOCKSTEP_KERNEL_FUNCTION float direction(float gradient, float pull, float* moments) const {
    return decoupled.without_decay(gradient + pull, moments);
  }
};

struct Sgd {
  static constexpr int kMoments = 0;

  LOCKSTEP_KERNEL_FUNCTION static float direction(float gradient, float pull, float* /*moments*/) {
    return gradient + pull;
  }
};

struct SignSgd {
  static constexpr int kMoments = 0;

  LOCKSTEP_KERNEL_FUNCTION static float direction(float gradient, float pull, float* /*moments*/) {
    return static_cast<float>(static_cast<int>(gradient > 0) - static_cast<int>(gradient < 0)) + pull;
  }
};

// As in PyTorch, the velocity leaves out the learning rate.
struct MomentumSgd {
  static constexpr int kMoments = 1;

  float momentum;
  float gradient_share, velocity_share;  // of the direction: 0 and 1, or for Nesterov's 1 and `momentum`

  LOCKSTEP_KERNEL_FUNCTION float direction(float gradient, float pull, float* velocity) const {
    const float force = gradient + pull;
    *velocity = without_denormal(momentum * *velocity + force);
    return gradient_share * force + velocity_share * *velocity;
  }
};

// Duchi, Hazan and Singer, 2011.
struct Adagrad {
  static constexpr int kMoments = 1;

  float epsilon;

  LOCKSTEP_KERNEL_FUNCTION float direction(float gradient, float pull, float* sum_of_squares) const {
    const float force = gradient + pull;
    *sum_of_squares += force * force;
    return force / (std::sqrt(*sum_of_squares) + epsilon);
  }
};

// Chen et al., 2023.
struct Lion {
  static constexpr int kMoments = 1;

  RunningMean stepped, kept;  // by beta1 and beta2

  LOCKSTEP_KERNEL_FUNCTION float direction(float gradient, float pull, float* mean) const {
    const float blend = stepped.after(*mean, gradient);
    *mean = kept.after(*mean, gradient);
    return SignSgd::direction(blend, pull, nullptr);
  }
};

using UpdateRule = std::variant<AdamW, Adam, Sgd, SignSgd, MomentumSgd, Adagrad, Lion>;

// The coefficients that all rules have.
struct UpdateRates {
  float gradient_scale;  // takes the mean, undoes the loss scale and clips
  float lr;
  float weight_decay;

  template <class Rule>
  LOCKSTEP_KERNEL_FUNCTION float direction(const Rule& rule, float gradient_sum, float weight,
                                           float* moments) const {
    return rule.direction(gradient_sum * gradient_scale, weight_decay * weight, moments);
  }
};

// weights -= lr * the rule's direction, for n consecutive elements.
struct Update {
  UpdateRule rule;
  UpdateRates rates;
  Vector<const float> gradient_sum;
  Vector<float> weights;
  Matrix<float> moments;  // [the rule's kMoments, n]
  Tensor rounded;         // [1, n]: gets the new weights in 16 bits; optional
};

// Sums of squares, one for each block of an update. On every back end, a block is padded with zeros
// and its second half is added to its first until one number is left.
struct UpdateSquares {
  Vector<float> weights;
  Vector<float> directions;
  Index block = kBlock;
};

// Brings a running mean of the gradient up to date, and writes a blend of the two, for n elements.
struct Momentum {
  RunningMean mean;
  RunningMean blend;  // as `mean` for Nesterov's momentum, and else all of the mean
  float gradient_scale;
  Vector<const float> gradient_sum;
  Vector<float> values;
  Tensor blended;  // [1, n]
};

// Kernels::update and ::measure_update for a GPU's host, whose memory its kernels cannot reach. They have the
// same bits, and use all the host's threads.
void update_on_host(const Update& update);
void measure_update_on_host(const Update& update, const UpdateSquares& squares);

}  // namespace lockstep::ops
