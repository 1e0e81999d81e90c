#pragma once

#include <optional>
#include <string>

#include "model/layers/branch.hpp"
#include "model/layers/grouped_linear.hpp"

namespace lockstep::model {

// Chooses each token's experts and their weights, and sorts the tokens by expert. It saves only its logits,
// and the backward pass chooses again. Every tensor rank has all of it, and forms a term of its gradient.
class Router {
 public:
  struct Buffers {
    Tensor logits;                // saved, fp32, [tokens, experts]
    Tensor d_logits;              // likewise, but in the run's type
    Matrix<float> d_log_weights;  // [tokens, choices]
    ops::Routing routing;
  };

  Router(const Builder& builder, const std::string& name, Index layer);

  const Linear& linear() const { return linear_; }
  // Whatever the choices, so many of the experts together have no more rows.
  Index most_rows(Index tokens, Index experts) const;
  Buffers buffers(Arenas& memory) const;

  // These two fill Routing::dispatch.
  ExpertRows forward(const Pass& pass, ConstTensor x, const Buffers& own) const;
  ExpertRows choose_again(const Pass& pass, const Buffers& own) const { return choose(pass, own, {}); }
  // After that: from d_log_weights and the router's own losses to d_logits.
  void backward(const Pass& pass, const Buffers& own) const;

 private:
  ops::Routing routing(const Pass& pass, const Buffers& own) const;
  ExpertRows choose(const Pass& pass, const Buffers& own, Vector<float> load) const;

  ExpertSettings settings_;
  Index layer_;
  Index grain_;
  float share_of_losses_;
  Linear linear_;
  std::optional<ParameterId> balance_;
};

}  // namespace lockstep::model
