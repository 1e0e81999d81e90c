#pragma once

#include <string>

#include "model/carver.hpp"
#include "model/layers.hpp"
#include "model/settings.hpp"

// The two residual branches of a transformer block, each y = x + dropout(f(norm(x))).
//
// They save only what would take a matrix product to get back. The norm's output is computed again, and
// GELU's comes back with its derivative. x, y and their gradients are [tokens, hidden].
namespace lockstep::model {

struct BranchScratch {
  Tensor narrow;  // [tokens, hidden]
  Tensor wide;    // [tokens, the branch's inner width]
  Vector<float> floats;
};

class AttentionBranch {
 public:
  struct Saved {
    Tensor qkv;    // [tokens, 3 * hidden]: all Q, all K, all V
    Tensor mixed;  // [tokens, hidden]
    Vector<float> log_sum;
  };

  AttentionBranch(ParameterList& parameters, const std::string& layer, const Settings& settings,
                  RandomKey dropout_key);

  Saved saved(Carver& carver) const;
  BranchScratch scratch(Carver& carver) const;

  void forward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
               Tensor y) const;
  // d_x may be d_y.
  void backward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
                ConstTensor d_y, Tensor d_x) const;

 private:
  ops::Attention attention(const Pass& pass, const Saved& saved) const;

  Index hidden_;
  Index heads_;
  Index sequence_;
  Norm norm_;
  Linear qkv_;
  Linear out_;
  DropoutSite probability_dropout_;
  DropoutSite dropout_;
};

class MlpBranch {
 public:
  struct Saved {
    Tensor up;  // [tokens, ffn_hidden], before GELU
  };

  MlpBranch(ParameterList& parameters, const std::string& layer, const Settings& settings,
            RandomKey dropout_key);

  Saved saved(Carver& carver) const;
  BranchScratch scratch(Carver& carver) const;

  // Fills only `saved` if y is empty.
  void forward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
               Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
                ConstTensor d_y, Tensor d_x) const;

 private:
  Index hidden_;
  Index ffn_hidden_;
  Norm norm_;
  Linear up_;
  Linear down_;
  DropoutSite dropout_;
};

}  // namespace lockstep::model
