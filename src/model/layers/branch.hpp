#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "model/layers/basic.hpp"
#include "model/layers/residual_stream.hpp"

// A block's residual branches, and the two ends that they have in common.
namespace lockstep::model {

// What a branch borrows: `saved` lasts from its forward pass to its backward pass, and `scratch` for one
// pass.
struct Arenas {
  Arena saved;
  Arena scratch;
};

// y = residual + f(x), where the residual is x unless a block's branches are parallel. These and their
// gradients are [tokens, hidden].
class Branch {
 public:
  virtual ~Branch() = default;

  // If so, it gets only this rank's rows of the ResidualStream. Any other is repeated on each tensor rank.
  virtual bool is_tensor_parallel() const { return false; }
  // Takes the buffers that the passes take, for the plan to count them.
  virtual void reserve(Arenas& memory) const = 0;
  // In the forward pass of one token, on all tensor ranks together.
  virtual Index multiply_adds() const = 0;
  // That decoding keeps of one sequence, with a Decoding::capacity of `positions`.
  virtual Index cache_bytes(Index /*positions*/) const { return 0; }

  // Fills only the saved buffers if y is empty.
  virtual void forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual,
                       Tensor y) const = 0;
  // d_x = d_residual + the gradient through f. d_x may be either of the other two.
  virtual void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y,
                        ConstTensor d_residual, Tensor d_x) const = 0;
  // As Unit::serve.
  virtual void serve(const Pass& /*pass*/, Arenas /*memory*/, bool /*backward*/) const {}
};

// What the two ends of a branch take turns in.
struct EndBuffers {
  Tensor product;    // saved, this rank's rows of the output before its norm, if it has one
  Tensor d_product;  // likewise, but not saved
  Tensor whole;      // [tokens, hidden], if the stream is divided
  ResidualStream::Buffers stream;
  Vector<float> floats;
  Memory gathering;  // for ranks that decode together
};

// The column-parallel layer from the stream to an MLP's inner width.
Linear widening(const Builder& builder, const std::string& name, Index inner);
// A branch's last layer, back to the stream. It is row-parallel, and in decoding column-parallel.
Linear narrowing(const Builder& builder, const std::string& name, const Partition& inner, bool biased);

// From the stream into a branch's column-parallel layers: its norm, if it has one there, and the all-gather.
// Doing both again is cheaper than saving the result.
class BranchInput {
 public:
  using Reader = Linear::Reader;

  // The backward passes of layers whose input's gradient any rank can form whole. The second forms that of
  // some tokens.
  struct Readers {
    std::function<void(ConstTensor input)> backward_weights;
    std::function<void(Tensor d_input, Range tokens)> backward_input;
  };

  BranchInput(const Builder& builder, const std::string& branch);

  // In these, `spare` is [tokens, hidden]. The input of all tokens may come to lie in it.
  ResidualStream::AllGather forward(const Pass& pass, ConstTensor x, Tensor spare,
                                    const EndBuffers& own) const;
  // With the readers' own backward passes, behind which the messages hide. They come in the order of their
  // making.
  void backward(const Pass& pass, ConstTensor x, std::span<const Reader> readers, ConstTensor d_residual,
                Tensor d_x, Tensor spare, const EndBuffers& own) const;
  void backward(const Pass& pass, ConstTensor x, const Readers& readers, ConstTensor d_residual, Tensor d_x,
                Tensor spare, const EndBuffers& own) const;

 private:
  void through_norm(const Pass& pass, ConstTensor x, ConstTensor d_input, ConstTensor d_residual, Tensor d_x,
                    const EndBuffers& own) const;

  ResidualStream stream_;
  std::optional<Norm> norm_;
};

// A branch's result joins the stream: y = residual + dropout(norm(result)), with or without the norm.
class ResidualAdd {
 public:
  ResidualAdd(const Builder& builder, const std::string& branch);

  const ResidualStream& stream() const { return stream_; }
  bool has_norm() const { return norm_.has_value(); }
  ops::Dropout mask(const Pass& pass) const { return dropout_.mask(pass); }
  EndBuffers buffers(Arenas& memory) const;

  // The result is in EndBuffers::product if there is a norm, and else in y.
  void forward(const Pass& pass, ConstTensor residual, Tensor y, const EndBuffers& own) const;
  // The gradient of the result for all tokens, which may come to lie in `spare`, [tokens, hidden].
  ResidualStream::AllGather backward(const Pass& pass, ConstTensor d_y, Tensor spare,
                                     const EndBuffers& own) const;

 private:
  ResidualStream stream_;
  std::optional<Norm> norm_;
  DropoutSite dropout_;
};

// From a branch's inner width back into the stream: a narrowing layer, and a ResidualAdd.
class BranchOutput {
 public:
  // The product's name is `branch`.`product`.
  BranchOutput(const Builder& builder, const std::string& branch, const std::string& product,
               const Partition& inner, bool biased);

  const Linear& linear() const { return linear_; }
  // Whether a recomputation must call forward() too.
  bool saves() const { return add_.has_norm(); }
  EndBuffers buffers(Arenas& memory) const;

  // inner: [tokens, this rank's inner width]
  void forward(const Pass& pass, ConstTensor inner, ConstTensor residual, Tensor y,
               const EndBuffers& own) const;
  ResidualStream::AllGather backward(const Pass& pass, ConstTensor d_y, Tensor spare,
                                     const EndBuffers& own) const {
    return add_.backward(pass, d_y, spare, own);
  }

 private:
  struct Gathering {
    Tensor inner;  // of all ranks
    Memory packed;
  };

  bool gathers() const { return parallel_.only_decodes() && parallel_.size() > 1; }
  Gathering gathering(Arena& arena) const;
  void multiply(const Pass& pass, ConstTensor inner, ops::Epilogue epilogue, Tensor y,
                const EndBuffers& own) const;

  TensorParallel parallel_;
  Partition inner_;
  Partition outputs_;
  Linear linear_;
  ResidualAdd add_;
};

}  // namespace lockstep::model
