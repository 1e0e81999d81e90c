#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model/layers/tensor_parallel.hpp"
#include "ops/gpu.hpp"

// The smallest parts of a model. Each declares its parameters when it is made, and owns no memory.
namespace lockstep::model {

// Empty for a parameter that this model does not have.
inline Tensor if_present(std::span<const Tensor> tensors, std::optional<ParameterId> id) {
  return id ? tensors[*id] : Tensor{};
}

// What a model is made for, beside its settings.
struct Layout {
  Index micro_batch = 1;
  Precision precision = Precision::fp32;
  RandomKey dropout_key;
  comm::ProcessGroup tensor_ranks{0, comm::Topology(1, 1)};
  bool only_decodes = false;
  ops::Target target = ops::Target::cpu;
};

// What a layer is made from. A copy with other settings makes layers of other sizes for the same model.
struct Builder {
  Model& model;
  Settings settings;
  const Layout& layout;
  BatchShape batch;
  TensorParallel parallel;

  template <class Made, class... Arguments>
  void add(Arguments&&... arguments) {
    model.units.push_back(std::make_unique<Made>(*this, std::forward<Arguments>(arguments)...));
  }
  // For a layer that gives each tensor rank some of `count` things.
  void limit_tensor_ranks(std::string_view key, Index count) const {
    if (count < model.tensor_limit.most) model.tensor_limit = {key, count};
  }
};

// The part of a linear layer that a tensor rank holds. A column-parallel layer has some outputs with their
// biases, and a row-parallel one some inputs, which yield one term of every output. By default it is all.
struct LinearShard {
  std::vector<Range> outputs;
  Range inputs;
};

// y = x weight^T + bias.    x: [tokens, in]    weight: [out, in]    y: [tokens, out]
class Linear {
 public:
  Linear(const Builder& builder, const std::string& name, Index in, Index out, float deviation, bool biased,
         const LinearShard& shard = {});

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

// A layer norm or an RMS norm, over the residual stream, or else over each run of `width` columns.
class Norm {
 public:
  Norm(const Builder& builder, const std::string& name) : Norm(builder, name, builder.settings.hidden) {}
  Norm(const Builder& builder, const std::string& name, Index width);

  void forward(const Pass& pass, ConstTensor x, Tensor y) const;
  // d_x = d_residual, which may be empty, + the gradient through the norm. d_x is not d_y.
  void backward(const Pass& pass, ConstTensor x, ConstTensor d_y, ConstTensor d_residual, Tensor d_x,
                Vector<float> scratch) const;
  // Of its gain and its bias, where those are trained.
  std::array<Tensor, 2> gradients(const Pass& pass) const {
    return {pass.gradients[gain_], if_present(pass.gradients, bias_)};
  }

 private:
  ops::LayerNorm operands(const Pass& pass) const;

  float gain_offset_;
  ParameterId gain_;
  std::optional<ParameterId> bias_;
  float epsilon_;
};

// A place in the model where elements are dropped, and all are multiplied by `scale`.
class DropoutSite {
 public:
  DropoutSite(const Builder& builder, const std::string& name, double rate, Index rows_per_sample,
              double scale = 1)
      : dropout_{.rate = static_cast<float>(rate),
                 .key = builder.layout.dropout_key.at(name),
                 .scale = static_cast<float>(scale)},
        rows_per_sample_(rows_per_sample) {}

  bool is_active() const { return dropout_.active(); }
  ops::Dropout mask(const Pass& pass) const;
  // In place.
  void forward(const Pass& pass, Tensor x) const;
  // The gradient of the input: `d_y` itself if the site is not active, or else in `buffer`.
  ConstTensor backward(const Pass& pass, ConstTensor d_y, Tensor buffer) const;

 private:
  ops::Dropout dropout_;
  Index rows_per_sample_;
};

}  // namespace lockstep::model
