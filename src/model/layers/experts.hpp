#pragma once

#include <string>

#include "model/layers/router.hpp"

namespace lockstep::model {

// A mixture of experts: the weighted sum of the few MLPs that a router chooses for each token. No token is
// dropped, and the buffers hold any choice. Tensor ranks divide each expert as they do an Mlp.
class Experts final : public Branch {
 public:
  Experts(const Builder& builder, const std::string& name, Index layer);

  bool is_tensor_parallel() const override { return true; }
  void reserve(Arenas& memory) const override { buffers(memory); }
  Index multiply_adds() const override { return multiply_adds_; }
  void forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, ConstTensor d_residual,
                Tensor d_x) const override;

 private:
  // All but the first have the sorted rows.
  struct Buffers {
    Tensor spare;     // [tokens, hidden]
    Tensor up, gate;  // saved, [rows, inner], before the activation, which may have no gate
    Tensor out;       // saved, [rows, hidden]
    Tensor x;         // [rows, hidden]
    Tensor wide;      // [rows, inner]
    Tensor gathered;  // for ranks that decode together: [rows, the inner width of them all]
    Memory packed;    // likewise
    Router::Buffers router;
    EndBuffers ends;
  };

  bool gathers() const { return parallel_.only_decodes() && parallel_.size() > 1; }
  Buffers buffers(Arenas& memory) const;
  void add_expert(const Builder& builder, const std::string& name);
  // From `wide` to the sum of each token's experts.
  void narrow_and_combine(const Pass& pass, const ExpertRows& rows, const Buffers& own, Tensor sum) const;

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
