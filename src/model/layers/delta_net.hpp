#pragma once

#include "model/layers/branch.hpp"
#include "ops/recurrence.hpp"

namespace lockstep::model {

// Gated DeltaNet (Yang et al., 2025), in attention's place: out(norm(delta rule(convolution(qkv))) *
// SiLU(gate)). Each tensor rank has some of the key heads, with their value heads. It saves only what would
// take a matrix product to get back.
class DeltaNet final : public Branch {
 public:
  DeltaNet(const Builder& builder, const std::string& name);

  bool is_tensor_parallel() const override { return true; }
  void reserve(Arenas& memory) const override { buffers(memory); }
  Index multiply_adds() const override { return multiply_adds_; }
  Index cache_bytes(Index /*positions*/) const override { return 2 * state_floats() * Index{sizeof(float)}; }
  void forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, ConstTensor d_residual,
                Tensor d_x) const override;

 private:
  // The first four are the projections, and the backward pass replaces them with their gradients.
  struct Buffers {
    Tensor qkv, gate, beta, decay;  // saved
    Tensor mixed;                   // saved, [tokens, value width]: the rule's output
    Vector<float> states;           // saved
    Tensor narrow;                  // [tokens, hidden]
    Tensor wide;                    // as qkv
    Tensor normed, d_gated;         // as mixed
    Vector<float> floats, workspace;
    EndBuffers ends;
  };

  Buffers buffers(Arenas& memory) const;
  Index ring_floats() const;
  Index state_floats() const { return shape_.state() + ring_floats(); }
  ops::ShortConvolution convolution(const Pass& pass, const Buffers& own) const;
  ops::DeltaRule rule(const Pass& pass, const Buffers& own) const;
  void continue_sequences(const Pass& pass, const Buffers& own) const;
  // Returns the input of `out_`, which lies in `wide`.
  ConstTensor normalise_and_gate(const Pass& pass, const Buffers& own) const;

  TensorParallel parallel_;
  Index hidden_;
  Index sequence_;
  Index taps_;
  ops::DeltaShape shape_;  // of this rank's heads
  bool trains_;
  Index teams_;
  Index multiply_adds_;
  BranchInput input_;
  Linear qkv_, gate_, beta_, decay_;
  ParameterId convolution_, a_log_, dt_bias_;
  Norm norm_;
  BranchOutput out_;
};

}  // namespace lockstep::model
