#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/layers/dropout_site.hpp"
#include "model/layers/linear_shard.hpp"

namespace lockstep::model {

// LoRA (Hu et al., 2021): beside a linear layer, y += u B^T, where u = scale * dropout(x) A^T.
//
// Each of transformers' modules has an A and a B, as in peft. Where our matrix holds several, such as Q, K
// and V, their As are stacked and so are their Bs. Where one module holds two of our matrices, they share an
// A. The factor beside the dimension that tensor ranks divide is divided too, and they all hold the other.
// They add up u, or its gradient, which is small, and the first alone adds the adapter's term to its own.
class Adapter {
 public:
  // Nothing unless lora.targets names some of the matrix, which the layer `name` has just added.
  static std::optional<Adapter> if_targeted(const Builder& builder, const std::string& name,
                                            ParameterId matrix, const LinearShard& shard);

  // Carries out the layer's own product, with the adapter's term in it. Its rows may be some of the tokens.
  void forward(const Pass& pass, const ops::Product& product, Index first_token) const;
  // Adds the adapter's term to the product for the input's gradient, as that `number` of those that do.
  void add_to_input_gradient(const Pass& pass, ConstTensor d_y, ops::Product& product, Index first_token,
                             Index number) const;
  // Of two that share an A, the one that was made first goes first.
  void backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const;

 private:
  // One module's columns of y on this rank. The other two are empty if it is no target.
  struct Part {
    Range cols;
    Range b_rows;
    Range ranks;                // columns of u, and rows of A
    std::vector<Share> shares;  // of the columns, if they are cut into parts
  };
  struct Buffers {
    Tensor d_u, u;   // [tokens, the rows of A]
    Tensor d_x;      // the adapters' terms of it, with dropout, where those of the ranks have another type
    Tensor dropped;  // as x, with dropout
    TensorParallel::Terms terms;  // of u or d_u
    ops::Dropout mask;
  };

  Adapter(const Builder& builder, const std::string& name, ParameterId matrix, const LinearShard& shard,
          std::vector<AdaptedRows> modules);

  Buffers buffers(Arena& arena, Index number = 0) const;
  Buffers buffers(const Pass& pass, ConstTensor rows, Index first_token, Index number = 0) const;
  // Fills u, and returns what it was made from.
  ConstTensor project(const Pass& pass, ConstTensor x, const Buffers& own) const;
  void project_back(const Pass& pass, ConstTensor d_y, const Buffers& own) const;

  BatchShape batch_;
  TensorParallel parallel_;
  bool is_row_parallel_, is_column_parallel_;
  Share inputs_;  // this rank's
  Index rank_;    // of each module
  Index ranks_ = 0;
  ops::Dropout scale_;
  DropoutSite dropout_;
  std::vector<Part> parts_;
  ParameterId a_{}, b_{};
  bool shares_a_ = false;
};

inline bool is_adapter(const Parameter& parameter) {
  return parameter.name.ends_with(".lora_a") || parameter.name.ends_with(".lora_b");
}

// Freezes all but the adapters, if there are any. Throws SettingError for a target that has matched nothing.
void train_only_adapters(const Settings& settings, Model& model);

}  // namespace lockstep::model
