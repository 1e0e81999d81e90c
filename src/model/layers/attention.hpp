#pragma once

#include "model/layers/branch.hpp"
#include "model/layers/head_norm.hpp"
#include "model/layers/rotary.hpp"

namespace lockstep::model {

// Causal self-attention, of which each tensor rank has some heads. It saves only what would take a matrix
// product to get back.
class Attention final : public Branch {
 public:
  Attention(const Builder& builder, const std::string& name);

  bool is_tensor_parallel() const override { return true; }
  void reserve(Arenas& memory) const override { buffers(memory); }
  Index multiply_adds() const override { return multiply_adds_; }
  Index cache_bytes(Index positions) const override {
    return 2 * kv_width() * cached_positions(positions) * bytes_per_element(batch_.precision);
  }
  void forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, ConstTensor d_residual,
                Tensor d_x) const override;

 private:
  struct Buffers {
    Tensor projected;       // saved: all gates, if there are any, and then `qkv`
    Tensor qkv;             // [tokens, (heads + 2 * kv_heads) * head_size]: all Q, all K, all V
    Tensor mixed;           // saved, [tokens, heads * head_size]
    Vector<float> log_sum;  // saved
    Tensor narrow;          // [tokens, hidden], or wider
    Tensor wide;            // as wide as `projected`, or wider
    Tensor gated;           // as `mixed`, if there are gates
    // Q and K as they meet, and their gradient. They lie in `qkv` and `wide`, unless they have norms.
    Tensor qk, d_qk;
    Memory of_norms;
    Vector<float> floats;
    EndBuffers ends;
  };
  struct Norms {
    HeadNorm queries, keys;
  };

  Buffers buffers(Arenas& memory) const;
  Index query_width() const { return heads_.queries.size() * head_size_; }
  Index kv_width() const { return heads_.kv.size() * head_size_; }
  Index qkv_width() const { return query_width() + 2 * kv_width(); }
  Index gate_width() const { return is_gated_ ? query_width() : 0; }
  Range qkv_cols() const { return {gate_width(), gate_width() + qkv_width()}; }
  Range query_cols() const { return {0, query_width()}; }
  Range key_cols() const { return {query_width(), query_width() + kv_width()}; }
  template <class TensorType>
  ops::Qkv<TensorType> separate(TensorType qk, TensorType qkv) const;
  void normalise_and_rotate(const Pass& pass, const Buffers& own) const;
  ops::Attention attention(const Pass& pass, const Buffers& own) const;
  // Returns the input of `out_`.
  ConstTensor apply_gates(const Pass& pass, const Buffers& own) const;
  Index cached_positions(Index capacity) const;
  // Of these key/value heads and these queries, counted within this rank's.
  ops::CachedAttention cached_attention(const Pass& pass, const Buffers& own, Range kv, Range queries) const;
  void attend_to_cache(const Pass& pass, const Buffers& own) const;

  Index hidden_;
  Heads heads_;
  Index absent_heads_;
  Index head_size_;
  bool is_gated_;
  BatchShape batch_;
  ops::Scoring scoring_;
  Index multiply_adds_;
  BranchInput input_;
  Linear qkv_;
  std::optional<Norms> norms_;
  std::optional<ParameterId> sinks_;
  Rotary rotary_;
  BranchOutput out_;
  DropoutSite probability_dropout_;
};

}  // namespace lockstep::model
