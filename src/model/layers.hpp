#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/settings.hpp"
#include "model/unit.hpp"

// The smallest parts of a model. Each declares its parameters when it is made, and owns no memory.
namespace lockstep::model {

// Empty for a parameter that this model does not have.
inline Tensor if_present(std::span<const Tensor> tensors, std::optional<ParameterId> id) {
  return id ? tensors[*id] : Tensor{};
}

// The part of a linear layer that a rank holds: some outputs with their biases, or else some inputs, which
// yield one term of every output. By default it is all.
struct Cut {
  std::vector<Range> outputs;
  Range inputs;
};

// y = x weight^T + bias.    x: [tokens, in]    weight: [out, in]    y: [tokens, out]
class Linear {
 public:
  Linear(ParameterList& parameters, const std::string& name, Index in, Index out, float deviation,
         bool biased, const Cut& cut = {});

  void forward(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue = {}) const;
  void forward_without_bias(const Pass& pass, ConstTensor x, Tensor y) const;
  void backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x,
                      const ops::Epilogue& epilogue = {}) const;
  void add_backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x) const;
  void backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const;

 private:
  ParameterId weight_;
  std::optional<ParameterId> bias_;
};

// A layer norm or an RMS norm, over the residual stream.
class Norm {
 public:
  Norm(ParameterList& parameters, const std::string& name, const Settings& settings);

  void forward(const Pass& pass, ConstTensor x, Tensor y) const;
  // d_x = d_residual, which may be empty, + the gradient through the norm
  void backward(const Pass& pass, ConstTensor x, ConstTensor d_y, ConstTensor d_residual, Tensor d_x,
                Vector<float> scratch) const;

 private:
  ops::LayerNorm operands(const Pass& pass) const;

  ParameterId gain_;
  std::optional<ParameterId> bias_;
  float epsilon_;
};

// A place in the model where elements are dropped.
class DropoutSite {
 public:
  DropoutSite(RandomKey key, const std::string& name, double rate, Index rows_per_sample)
      : key_(key.at(name)), rate_(static_cast<float>(rate)), rows_per_sample_(rows_per_sample) {}

  bool drops() const { return rate_ > 0; }
  ops::Dropout mask(const Pass& pass) const {
    return {pass.batch.training ? rate_ : 0, key_, pass.batch.first_sample * rows_per_sample_};
  }
  // In place.
  void forward(const Pass& pass, Tensor x) const;
  // The gradient of the input: `d_y` itself if nothing is dropped, or else in `buffer`.
  ConstTensor backward(const Pass& pass, ConstTensor d_y, Tensor buffer) const;

 private:
  RandomKey key_;
  float rate_;
  Index rows_per_sample_;
};

}  // namespace lockstep::model
