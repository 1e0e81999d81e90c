#pragma once

#include <optional>
#include <string>

#include "model/layers/adapter.hpp"

// The smallest parts of a model. Each declares its parameters when it is made, and owns no memory.
namespace lockstep::model {

// Empty for a parameter that this model does not have.
inline Tensor if_present(std::span<const Tensor> tensors, std::optional<ParameterId> id) {
  return id ? tensors[*id] : Tensor{};
}

// A tensor whose rows each act on one channel or head, so that no optimizer takes it for a matrix. This rank
// holds the shard's outputs.
ParameterId add_elementwise(const Builder& builder, const std::string& name, const std::vector<Index>& shape,
                            Initial initial, const LinearShard& shard);

// y = x weight^T + bias, and an adapter's term if lora.targets names it.
//   x: [tokens, in]    weight: [out, in]    y: [tokens, out]
class Linear {
 public:
  Linear(const Builder& builder, const std::string& name, Index in, Index out, float deviation, bool biased,
         const LinearShard& shard = {});
  // Says that it is several maps with that many outputs each, fused for speed.
  void stack(const Builder& builder, std::vector<Index> heights) const;

  // Given `rows`, these touch only those of their operands and their epilogue's.
  struct Rows {
    std::optional<Range> range;
    Index first_token;  // for an adapter's dropout

    Rows() : first_token(0) {}
    Rows(Range tokens) : Rows(tokens, tokens.begin) {}
    Rows(Range rows, Index first) : range(rows), first_token(first) {}
  };
  void forward(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue = {},
               Rows rows = {}) const;
  void backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x, const ops::Epilogue& epilogue = {},
                      Rows rows = {}) const;
  void backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const;

  // One of some layers that read the same input, and the gradient of its output.
  struct Reader {
    const Linear* linear;
    ConstTensor d_y;
  };
  // That input's gradient, in one product. It has the fields of `result`, which names `out`.
  static void backward_input(const Pass& pass, std::span<const Reader> readers, const ops::Product& result,
                             Rows rows = {});

  // Those passes in two steps, for a caller that groups the products of several layers without an adapter.
  bool has_adapter() const { return adapter_.has_value(); }
  ops::Product forward_product(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue,
                               Rows rows) const;
  static ops::Product input_product(const Pass& pass, std::span<const Reader> readers, ops::Product result,
                                    Rows rows);
  ops::Product weight_product(const Pass& pass, ConstTensor x, ConstTensor d_y) const;

 private:
  ParameterId weight_;
  std::optional<ParameterId> bias_;
  bool adds_bias_;  // of row-parallel ranks, only the first does
  ops::SumParts forward_parts_;
  Index backward_parts_ = 1;
  std::vector<Share> outputs_;  // if those are cut into parts
  std::optional<Adapter> adapter_;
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

  // For one whose runs are heads, of which tensor ranks have different ones. Its table has a term for each
  // part.
  void backward_of_heads(const Pass& pass, const TensorParallel& parallel, ConstTensor x, ConstTensor d_y,
                         Tensor d_x, Vector<float> scratch) const;

  // Where tensor ranks each see some of the input, the gradient of gain and bias is a sum of terms. Those are
  // rows of a table, which lies at the end of the scratch memory, in so many more floats.
  static Index table_floats(Index terms, Index width) { return 2 * (terms + 1) * width; }
  bool is_trained(const Pass& pass) const;
  Tensor table_in(Vector<float> scratch, Index terms) const;
  // As backward, into those rows of it: one, or one for each ops::kNormChunkRows of x.
  void backward_into(const Pass& pass, ConstTensor x, ConstTensor d_y, ConstTensor d_residual, Tensor d_x,
                     Vector<float> scratch, Tensor terms) const;
  void add_up(const Pass& pass, Tensor table) const;

 private:
  ops::LayerNorm operands(const Pass& pass) const;

  Index width_;
  float gain_offset_;
  ParameterId gain_;
  std::optional<ParameterId> bias_;
  float epsilon_;
};

}  // namespace lockstep::model
