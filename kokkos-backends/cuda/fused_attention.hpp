#pragma once

#include <memory>
#include <string_view>

#include "cuda/attention_graph.hpp"
#include "ops/device.hpp"
#include "ops/operands.hpp"

namespace lockstep::cuda {

// Our attention in cuDNN's terms. Its workspace is fixed, so a large batch is taken in parts.
class FusedAttention {
 public:
  // Without cuDNN, in fp32 and before Ampere, it takes no memory and refuses everything.
  FusedAttention(Precision precision, bool deterministic);

  // Each returns why it has done nothing, or an empty text. Dropout takes cuDNN's own masks, which are not
  // those of Dropout::factor, so with dropout both passes accept or neither does.
  std::string_view forward(const ops::Attention& attention);
  std::string_view backward(const ops::Attention& attention, ConstTensor d_out, const ops::Qkv<Tensor>& d,
                            Vector<float> scratch);

 private:
  using Matrices = std::array<ConstTensor, kMatrices>;

  AttentionShape shape_of(const ops::Attention& attention, const Matrices& matrices, bool backward) const;
  std::string_view refusal(const ops::Attention& attention, const Matrices& matrices, bool backward);
  std::string_view forward_refusal(const ops::Attention& attention);
  void run(const ops::Attention& attention, const Matrices& matrices, bool backward,
           Vector<float> statistics);

  bool deterministic_;
  std::string_view unavailable_;
  ops::Allocation workspace_;
  ops::Allocation dropout_key_;
  std::unique_ptr<AttentionGraphs> graphs_;
};

}  // namespace lockstep::cuda
