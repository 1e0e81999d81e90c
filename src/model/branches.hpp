#pragma once

#include <optional>
#include <string>

#include "model/arena.hpp"
#include "model/layers.hpp"
#include "model/rotary.hpp"
#include "model/settings.hpp"
#include "model/split.hpp"

// The two residual branches of a transformer block, each y = x + dropout(f(norm(x))).
//
// They save only what would take a matrix product to get back. The norm's output is computed again, and
// the activation's comes back with its derivative. x, y and their gradients are [tokens, hidden].
//
// In a split model, heads and inner widths are this part's. The parts join their work in a BranchEnd, and add
// up their terms of the gradient of norm(x).
namespace lockstep::model {

struct BranchScratch {
  Tensor narrow;  // [tokens, hidden], or wider
  Tensor wide;    // [tokens, the branch's inner width], or wider
  Vector<float> floats;
  Memory messages;
};

// The product that leads from a branch's inner width back to the stream.
class BranchEnd : public Linear {
 public:
  BranchEnd(ParameterList& parameters, const std::string& name, const Shares& inner, bool biased,
            const Settings& settings, const Split& split, const Exchange& exchange);

  // For this, and for the branch's backward pass.
  Memory messages(Arena& arena) const;
  // y = x + dropout(inner weight^T + bias), on every part.    inner: [tokens, this part's inner width]
  void finish(const Pass& pass, ConstTensor inner, ConstTensor x, const DropoutSite& dropout, Tensor y,
              Memory messages) const;

 private:
  struct Gathering {
    Tensor inner;  // of all parts
    Memory packed;
  };
  Gathering gathering(Arena& arena) const;
  void finish_by_outputs(const Pass& pass, ConstTensor inner, ConstTensor x, Tensor y, Memory messages) const;

  Exchange exchange_;
  Shares inner_;
  Shares outputs_;
  bool is_cut_by_outputs_;
};

class AttentionBranch {
 public:
  struct Saved {
    Tensor qkv;    // [tokens, (heads + 2 * kv_heads) * head_size]: all Q, all K, all V, after rotation
    Tensor mixed;  // [tokens, heads * head_size]
    Vector<float> log_sum;
  };

  AttentionBranch(ParameterList& parameters, const std::string& layer, const Settings& settings,
                  const Split& split, const Exchange& exchange, RandomKey dropout_key);

  Saved saved(Arena& arena) const;
  BranchScratch scratch(Arena& arena) const;
  // Elements: a key and a value.
  Index cached_per_position() const { return 2 * kv_width(); }

  void forward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
               Tensor y) const;
  // d_x may be d_y.
  void backward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
                ConstTensor d_y, Tensor d_x) const;

 private:
  Index query_width() const { return heads_.queries.size() * head_size_; }
  Index kv_width() const { return heads_.kv.size() * head_size_; }
  Index qkv_width() const { return query_width() + 2 * kv_width(); }
  Tensor queries_and_keys(Tensor qkv) const { return qkv.slice_cols({0, query_width() + kv_width()}); }
  template <class TensorType>
  ops::Qkv<TensorType> separate(TensorType qkv) const;
  ops::Attention attention(const Pass& pass, const Saved& saved) const;
  // Of these key/value heads and these queries, counted within the part.
  ops::CachedAttention cached_attention(const Pass& pass, const Saved& saved, Range kv, Range queries) const;
  void attend_to_cache(const Pass& pass, const Saved& saved) const;

  Index hidden_;
  Heads heads_;
  Index absent_heads_;
  Index head_size_;
  Index sequence_;
  Exchange exchange_;
  Norm norm_;
  Linear qkv_;
  Rotary rotary_;
  BranchEnd out_;
  DropoutSite probability_dropout_;
  DropoutSite dropout_;
};

class MlpBranch {
 public:
  struct Saved {
    Tensor up, gate;  // [tokens, ffn_hidden], before the activation; only SwiGLU has a gate
  };

  MlpBranch(ParameterList& parameters, const std::string& layer, const Settings& settings, const Split& split,
            const Exchange& exchange, RandomKey dropout_key);

  Saved saved(Arena& arena) const;
  BranchScratch scratch(Arena& arena) const;

  // Fills only `saved` if y is empty.
  void forward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
               Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
                ConstTensor d_y, Tensor d_x) const;

 private:
  Index hidden_;
  Index ffn_hidden_;
  Activation activation_;
  Exchange exchange_;
  Norm norm_;
  std::optional<Linear> gate_;
  Linear up_;
  BranchEnd down_;
  DropoutSite dropout_;
};

}  // namespace lockstep::model
