#pragma once

#include <optional>
#include <string>

#include "model/layers/basic.hpp"

// A block's residual branches, and the two ends that Attention and Mlp have in common.
namespace lockstep::model {

// What a branch borrows: `saved` lasts from its forward pass to its backward pass, and `scratch` for one
// pass.
struct Arenas {
  Arena saved;
  Arena scratch;
};

// y = residual + f(x), where the residual is x unless a block's branches are parallel. These and their
// gradients are [tokens, hidden], and every tensor rank has the whole of them.
class Branch {
 public:
  virtual ~Branch() = default;

  // Takes the buffers that the passes take, for the plan to count them.
  virtual void reserve(Arenas& memory) const = 0;
  // In the forward pass of one token, on all tensor ranks together.
  virtual Index multiply_adds() const = 0;
  // That decoding keeps of one sequence, with a Decoding::capacity of `positions`.
  virtual Index cached_elements(Index /*positions*/) const { return 0; }

  // Fills only the saved buffers if y is empty.
  virtual void forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual,
                       Tensor y) const = 0;
  // d_x = d_residual + the gradient through f. d_x may be either of the other two.
  virtual void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y,
                        ConstTensor d_residual, Tensor d_x) const = 0;
};

// From the stream into a branch: its norm, if it has one there. Computing that again is cheaper than saving
// it.
class BranchInput {
 public:
  BranchInput(const Builder& builder, const std::string& branch);

  // x itself, or its norm in `buffer`.
  ConstTensor forward(const Pass& pass, ConstTensor x, Tensor buffer) const;
  // `d_input` is this tensor rank's term, with the stream's stride, and is overwritten.
  void backward(const Pass& pass, ConstTensor x, Tensor d_input, ConstTensor d_residual, Tensor d_x,
                Vector<float> floats, Memory messages) const;

 private:
  TensorParallel parallel_;
  std::optional<Norm> norm_;
};

// From a branch's inner width back into the stream: y = residual + dropout(norm(inner weight^T + bias)), on
// every rank, with or without the norm. The product is row-parallel, and in decoding column-parallel.
class BranchOutput {
 public:
  struct Buffers {
    Tensor product;        // saved, [tokens, hidden], if there is a norm
    Tensor d_product;      // likewise, but not saved
    Vector<float> floats;  // these two serve the BranchInput too
    Memory messages;
  };

  // The product's name is `branch`.`product`.
  BranchOutput(const Builder& builder, const std::string& branch, const std::string& product,
               const Partition& inner, bool biased);

  const Linear& linear() const { return linear_; }
  // Whether a recomputation must call forward() too.
  bool saves() const { return norm_.has_value(); }
  Buffers buffers(Arenas& memory) const;

  // inner: [tokens, this rank's inner width]
  void forward(const Pass& pass, ConstTensor inner, ConstTensor residual, Tensor y, const Buffers& own) const;
  // The gradient of the product, which may come to lie in `spare`, [tokens, hidden].
  ConstTensor backward(const Pass& pass, ConstTensor d_y, Tensor spare, const Buffers& own) const;

 private:
  struct Gathering {
    Tensor inner;  // of all ranks
    Memory packed;
  };

  bool gathers() const { return parallel_.only_decodes() && parallel_.size() > 1; }
  Gathering gathering(Arena& arena) const;
  void multiply(const Pass& pass, ConstTensor inner, ops::Epilogue epilogue, Tensor y, Memory messages) const;

  TensorParallel parallel_;
  Partition inner_;
  Partition outputs_;
  Linear linear_;
  std::optional<Norm> norm_;
  DropoutSite dropout_;
};

}  // namespace lockstep::model
