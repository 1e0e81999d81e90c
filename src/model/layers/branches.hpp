#pragma once

#include <optional>
#include <string>

#include "model/layers/basic.hpp"
#include "model/layers/rotary.hpp"

namespace lockstep::model {

// What a branch borrows: `saved` lasts from its forward pass to its backward pass, and `scratch` for one
// pass.
struct Arenas {
  Arena saved;
  Arena scratch;
};

// One residual branch of a block, y = x + f(x). x, y and their gradients are [tokens, hidden], and every
// tensor rank has the whole of them.
class Branch {
 public:
  virtual ~Branch() = default;

  // Takes the buffers that the passes take, for the plan to count them.
  virtual void reserve(Arenas& memory) const = 0;
  // In the forward pass of one token, on all tensor ranks together.
  virtual Index multiply_adds() const = 0;
  // The elements that decoding keeps.
  virtual Index cached_per_position() const { return 0; }

  // Fills only the saved buffers if y is empty.
  virtual void forward(const Pass& pass, Arenas memory, ConstTensor x, Tensor y) const = 0;
  // d_x may be d_y.
  virtual void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y,
                        Tensor d_x) const = 0;
};

// The product that leads from a branch's inner width back to the stream. In decoding it is column-parallel.
class RowParallelLinear : public Linear {
 public:
  RowParallelLinear(const Builder& builder, const std::string& name, const Partition& inner, bool biased);

  // For this, and for an all-reduce in the branch's backward pass.
  Memory messages(Arena& arena) const;
  // y = x + dropout(inner weight^T + bias), on every rank.    inner: [tokens, this rank's inner width]
  void finish(const Pass& pass, ConstTensor inner, ConstTensor x, const DropoutSite& dropout, Tensor y,
              Memory messages) const;

 private:
  struct Gathering {
    Tensor inner;  // of all ranks
    Memory packed;
  };

  bool gathers() const { return parallel_.only_decodes() && parallel_.size() > 1; }
  Gathering gathering(Arena& arena) const;
  void finish_by_columns(const Pass& pass, ConstTensor inner, ConstTensor x, Tensor y, Memory messages) const;

  TensorParallel parallel_;
  Partition inner_;
  Partition outputs_;
};

// The two branches below are y = x + dropout(f(norm(x))). They save only what would take a matrix product to
// get back: the norm's output is computed again, and the activation's comes back with its derivative. Heads
// and inner widths are this tensor rank's.

class Attention final : public Branch {
 public:
  Attention(const Builder& builder, const std::string& name);

  void reserve(Arenas& memory) const override { buffers(memory); }
  Index multiply_adds() const override { return multiply_adds_; }
  Index cached_per_position() const override { return 2 * kv_width(); }
  void forward(const Pass& pass, Arenas memory, ConstTensor x, Tensor y) const override;
  void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, Tensor d_x) const override;

 private:
  struct Buffers {
    Tensor qkv;    // saved, [tokens, (heads + 2 * kv_heads) * head_size]: all Q, all K, all V, after rotation
    Tensor mixed;  // saved, [tokens, heads * head_size]
    Vector<float> log_sum;  // saved
    Tensor narrow;          // [tokens, hidden], or wider
    Tensor wide;            // as wide as qkv, or wider
    Vector<float> floats;
    Memory messages;
  };

  Buffers buffers(Arenas& memory) const;
  Index query_width() const { return heads_.queries.size() * head_size_; }
  Index kv_width() const { return heads_.kv.size() * head_size_; }
  Index qkv_width() const { return query_width() + 2 * kv_width(); }
  Tensor queries_and_keys(Tensor qkv) const { return qkv.slice_cols({0, query_width() + kv_width()}); }
  template <class TensorType>
  ops::Qkv<TensorType> separate(TensorType qkv) const;
  ops::Attention attention(const Pass& pass, const Buffers& own) const;
  // Of these key/value heads and these queries, counted within this rank's.
  ops::CachedAttention cached_attention(const Pass& pass, const Buffers& own, Range kv, Range queries) const;
  void attend_to_cache(const Pass& pass, const Buffers& own) const;

  TensorParallel parallel_;
  Index hidden_;
  Heads heads_;
  Index absent_heads_;
  Index head_size_;
  Index sequence_;
  Index multiply_adds_;
  Norm norm_;
  Linear qkv_;
  Rotary rotary_;
  RowParallelLinear out_;
  DropoutSite probability_dropout_;
  DropoutSite dropout_;
};

class Mlp final : public Branch {
 public:
  Mlp(const Builder& builder, const std::string& name);

  void reserve(Arenas& memory) const override { buffers(memory); }
  Index multiply_adds() const override { return multiply_adds_; }
  void forward(const Pass& pass, Arenas memory, ConstTensor x, Tensor y) const override;
  void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, Tensor d_x) const override;

 private:
  struct Buffers {
    Tensor up, gate;  // saved, [tokens, ffn_hidden], before the activation; only SwiGLU has a gate
    Tensor narrow;    // [tokens, hidden]
    Tensor wide;      // [tokens, ffn_hidden]
    Vector<float> floats;
    Memory messages;
  };

  Buffers buffers(Arenas& memory) const;

  TensorParallel parallel_;
  Index hidden_;
  Index ffn_hidden_;
  Index multiply_adds_;
  Activation activation_;
  Norm norm_;
  std::optional<Linear> gate_;
  Linear up_;
  RowParallelLinear down_;
  DropoutSite dropout_;
};

}  // namespace lockstep::model
