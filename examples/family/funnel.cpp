// A family from outside the tree, to copy from: a Llama whose MLPs widen from the first block to the last,
// and whose blocks end with a third branch of its own. Build it in with -DLOCKSTEP_FAMILIES=examples/family.
#include <algorithm>

#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

// y = residual + up(ReLU(down(norm(x)))), through model.bottleneck elements.
//
// It is small, so every tensor rank holds all of it and computes the same. It owns no memory: the engine
// lends it weights, gradients and buffers for each pass, which is how it gets ZeRO, offload and
// recomputation.
class Bottleneck final : public Branch {
 public:
  // Each layer declares its parameters, under the names that checkpoints will have.
  Bottleneck(const Builder& builder, const std::string& name)
      : hidden_(builder.settings.hidden),
        width_(static_cast<Index>(builder.settings.own("model.bottleneck"))),
        norm_(builder, name + "_norm"),
        down_(builder, name + ".down", hidden_, width_, deviation(builder), /*biased=*/true),
        up_(builder, name + ".up", width_, hidden_, deviation(builder), /*biased=*/false) {}

  void reserve(Arenas& memory) const override { buffers(memory); }
  Index multiply_adds() const override { return 2 * hidden_ * width_; }

  void forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual,
               Tensor y) const override {
    const Buffers own = buffers(memory);
    norm_.forward(pass, x, own.normed);
    down_.forward(pass, own.normed, own.activated);
    pass.kernels.rectify(own.activated, own.activated, own.activated);
    if (!y.empty()) up_.forward(pass, own.activated, y, {.residual = residual});
  }

  void backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, ConstTensor d_residual,
                Tensor d_x) const override {
    const Buffers own = buffers(memory);
    up_.backward_weights(pass, own.activated, d_y);
    up_.backward_input(pass, d_y, own.d_inner);
    pass.kernels.rectify(own.activated, own.d_inner, own.d_inner);

    // Computing the norm again is cheaper than saving it.
    norm_.forward(pass, x, own.normed);
    down_.backward_weights(pass, own.normed, own.d_inner);
    const Tensor d_normed = own.normed;
    down_.backward_input(pass, own.d_inner, d_normed);
    norm_.backward(pass, x, d_normed, d_residual, d_x, own.floats);
  }

 private:
  struct Buffers {
    Tensor activated;  // [tokens, width], saved for the backward pass
    Tensor normed;     // [tokens, hidden]
    Tensor d_inner;    // [tokens, width]
    Vector<float> floats;
  };

  static float deviation(const Builder& builder) { return static_cast<float>(builder.settings.init_std); }

  Buffers buffers(Arenas& memory) const {
    auto& [saved, scratch] = memory;
    return {saved.per_token(width_), scratch.per_token(hidden_), scratch.per_token(width_),
            scratch.floats(ops::layer_norm_scratch(scratch.shape().tokens(), hidden_))};
  }

  Index hidden_;
  Index width_;
  Norm norm_;
  Linear down_;
  Linear up_;
};

Branches funnel_layer(const Builder& of_model, const std::string& name, Index number) {
  Builder builder = of_model;  // with settings for this block alone
  Settings& settings = builder.settings;
  settings.ffn_hidden = std::max<Index>(1, settings.ffn_hidden * (number + 1) / settings.layers);
  Branches branches;
  branches.push_back(std::make_unique<Attention>(builder, name + ".attention"));
  branches.push_back(std::make_unique<Mlp>(builder, name + ".mlp"));
  branches.push_back(std::make_unique<Bottleneck>(builder, name + ".bottleneck"));
  return branches;
}

}  // namespace

// Named as the file is.
Family funnel() {
  Family family = transformer("funnel", "Funnel");
  family.defaults["model.tied"] = "true";
  family.keys = {{.name = "model.bottleneck",
                  .is_count = true,
                  .least = 1,
                  .most = 4096,
                  .absent = "16",
                  .help = "The inner width of each block's third branch."}};
  family.layer = funnel_layer;
  return family;
}

}  // namespace lockstep::model::families
