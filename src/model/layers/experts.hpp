#pragma once

#include <string>

#include "model/layers/router.hpp"
#include "model/layers/token_exchange.hpp"

namespace lockstep::model {

// A mixture of experts: the weighted sum of the few MLPs that a router chooses for each token. No token is
// dropped, and the buffers hold any choice. Tensor ranks divide each expert as they do an Mlp, and add up its
// rows before those are combined. Expert-parallel ranks each have some of them.
class Experts final : public Branch {
 public:
  Experts(const Builder& builder, const std::string& name, Index layer);

  bool is_tensor_parallel() const override { return true; }
  void reserve(Arenas& memory) const override { buffers(memory); }
  Index multiply_adds() const override { return multiply_adds_; }
  void forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, ConstTensor d_residual,
                Tensor d_x) const override;
  void serve(const Pass& pass, Arenas memory, bool backward) const override;

 private:
  // What this rank's experts work on. Without expert parallelism, `x` and `out` are those of Buffers.
  struct Inbox {
    Tensor x, out;                // [rows, hidden], where one may take the other's place
    Tensor up, gate;              // saved, [rows, inner], before the activation, which may have no gate
    Tensor wide;                  // [rows, inner]
    TensorParallel::Terms terms;  // of `out`
  };
  struct Buffers {
    Tensor spare;  // [tokens, hidden]
    Tensor x;      // [the sorted rows, hidden]
    Tensor out;    // likewise, and saved
    Inbox inbox;
    Tensor gathered;  // for ranks that decode together: [rows, the inner width of them all]
    Memory packed;    // likewise
    Router::Buffers router;
    EndBuffers ends;
  };

  bool gathers() const { return parallel_.only_decodes() && parallel_.size() > 1; }
  Buffers buffers(Arenas& memory) const;
  void add_expert(const Builder& builder, const std::string& name);
  void widen(const Pass& pass, const ExpertRows& rows, const Inbox& inbox) const;
  void decode_together(const Pass& pass, const ExpertRows& rows, const Buffers& own, Tensor sum) const;

  // The experts' own passes: from Buffers::x to ::out, from the gradient in ::out to x's in its place, and
  // from ::x to the remaining gradients of the weights.
  void experts_forward(const TokenExchange& exchange, const Buffers& own) const;
  void experts_backward(const TokenExchange& exchange, const Buffers& own) const;
  void experts_backward_weights(const TokenExchange& exchange, const Buffers& own) const;

  ExpertParallel division_;
  TensorParallel parallel_;
  Partition inner_, hidden_;
  Index multiply_adds_;
  Activation activation_;
  BranchInput input_;
  Router router_;
  ResidualAdd add_;
  GroupedLinear gate_, up_, down_;
};

}  // namespace lockstep::model
