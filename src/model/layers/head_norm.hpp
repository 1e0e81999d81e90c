#pragma once

#include <string>

#include "model/layers/basic.hpp"

namespace lockstep::model {

// The norm of the queries, or of the keys: head by head with one gain for all, or over all heads. Its input
// and output are this tensor rank's heads. To normalise over all, each rank gathers them and does the whole.
class HeadNorm {
 public:
  // `group` consecutive queries share each of the heads: 1 for the queries themselves.
  HeadNorm(const Builder& builder, const std::string& name, Index group);

  // Scratch memory for either pass.
  Index bytes(const BatchShape& batch) const;
  void forward(const Pass& pass, ConstTensor x, Tensor y, Memory scratch) const;
  void backward(const Pass& pass, ConstTensor x, ConstTensor d_y, Tensor d_x, Memory scratch) const;

 private:
  struct Buffers {
    Vector<float> floats;
    Tensor x, y, d_x;  // [tokens, all heads], if it gathers them
    Memory messages;
  };

  bool gathers() const { return is_whole_ && parallel_.size() > 1; }
  Buffers buffers(Arena& arena) const;
  // The columns that a rank holds. In decoding the first head may also be an earlier rank's.
  Range held_by(int rank) const;
  void gather(const Pass& pass, ConstTensor mine, Tensor whole, Memory messages) const;

  BatchShape batch_;
  TensorParallel parallel_;
  Partition queries_;
  Index head_size_;
  Index group_;
  Index width_;  // of all heads
  bool is_whole_;
  Norm norm_;
};

}  // namespace lockstep::model
