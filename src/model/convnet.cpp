// What passes between a convnet's units is [samples, features], with a sample's planes in PyTorch's order.
#include "model/convnet.hpp"

#include <cmath>

#include "model/arena.hpp"
#include "model/layers.hpp"

namespace lockstep::model {
namespace {

// He et al., 2015: a layer and its ReLU then keep the size of their input.
float deviation_before_relu(Index inputs) { return std::sqrt(2 / static_cast<float>(inputs)); }

struct Features {
  BatchShape batch;
  Index width;

  // Empty if `memory` is.
  Tensor in(Memory memory) const {
    return memory.empty() ? Tensor{} : Arena(batch, memory).tensor(batch.samples, width);
  }
  Index bytes() const {
    return measure(batch, [&](Arena& arena) { arena.tensor(batch.samples, width); });
  }
};

// y = dropout(max pool(ReLU(x * weight + bias))).    weight: [filters, channels, kernel, kernel]
class ConvolutionLayer final : public Unit {
 public:
  // The first one reads the batch's pixels.
  ConvolutionLayer(ParameterList& parameters, const std::string& name, const ops::Convolution& layer,
                   const BatchShape& batch, bool is_first, DropoutSite dropout)
      : layer_(layer),
        x_{batch, layer.in.size()},
        y_{batch, layer.pooled().size()},
        is_first_(is_first),
        group_(parameters.begin_group()),
        weight_(parameters.add(name + ".weight",
                               {layer.filters, layer.in.channels, layer.kernel, layer.kernel},
                               {.deviation = deviation_before_relu(layer.patch_size())})),
        bias_(parameters.add(name + ".bias", {layer.filters}, {})),
        dropout_(dropout) {}

  std::vector<GroupId> groups() const override { return {group_}; }

  Footprint footprint() const override {
    const Index scratch_bytes = measure(x_.batch, [&](Arena& arena) { scratch(arena); });
    return {.output = y_.bytes(),
            .saved = measure(x_.batch, [&](Arena& arena) { saved(arena); }),
            .forward_scratch = scratch_bytes,
            .backward_scratch = scratch_bytes};
  }

  void forward(const Pass& pass) const override {
    const auto [patches, winners] = saved(pass);
    const Scratch buffers = scratch(pass);
    const Tensor y = y_.in(pass.output);
    pass.kernels.gather_patches(layer_, input(pass, buffers.pixels), patches);
    pass.kernels.matmul({ops::plain(pass.weights[weight_]), ops::plain(patches), buffers.sums});
    pass.kernels.pool_forward(layer_, buffers.sums, pass.weights[bias_], y, winners);
    if (!y.empty()) dropout_.forward(pass, y);
  }

  void backward(const Pass& pass) const override {
    const auto [patches, winners] = saved(pass);
    const Scratch buffers = scratch(pass);
    const Tensor d_sums = buffers.sums;
    pass.kernels.pool_backward(layer_, dropout_.backward(pass, y_.in(pass.d_output), buffers.d_y), winners,
                               d_sums, pass.gradients[bias_]);
    pass.kernels.matmul({ops::plain(d_sums), ops::transposed(patches), pass.gradients[weight_]});
    if (is_first_) return;
    // The patches have served, and take their own gradient.
    pass.kernels.matmul({ops::transposed(pass.weights[weight_]), ops::plain(d_sums), patches});
    pass.kernels.fold_patches(layer_, patches, x_.in(pass.d_input));
  }

 private:
  struct Saved {
    Tensor patches;
    ops::Winners winners;
  };
  struct Scratch {
    Tensor sums;
    Tensor pixels;  // in 16 bits
    Tensor d_y;     // after dropout
  };

  Index places() const { return x_.batch.samples * layer_.convolved().area(); }
  bool rounds_pixels() const { return is_first_ && x_.batch.precision != Precision::fp32; }

  Saved saved(Arena& arena) const {
    return {arena.tensor(layer_.patch_size(), places()), arena.integers(y_.batch.samples * y_.width)};
  }
  Scratch scratch(Arena& arena) const {
    const Index samples = x_.batch.samples;
    return {arena.tensor(layer_.filters, places()), arena.tensor(rounds_pixels() ? samples : 0, x_.width),
            arena.tensor(dropout_.drops() ? samples : 0, y_.width)};
  }
  Saved saved(const Pass& pass) const {
    Arena arena(x_.batch, pass.saved);
    return saved(arena);
  }
  Scratch scratch(const Pass& pass) const {
    Arena arena(x_.batch, pass.scratch);
    return scratch(arena);
  }

  ConstTensor input(const Pass& pass, Tensor buffer) const {
    if (!is_first_) return x_.in(pass.input);
    if (!rounds_pixels()) return pass.batch.pixels;
    pass.kernels.convert(pass.batch.pixels, buffer);
    return buffer;
  }

  ops::Convolution layer_;
  Features x_, y_;
  bool is_first_;
  GroupId group_;
  ParameterId weight_, bias_;
  DropoutSite dropout_;
};

// y = dropout(ReLU(x weight^T + bias))
class HiddenLayer final : public Unit {
 public:
  HiddenLayer(ParameterList& parameters, const std::string& name, const Features& x, Index width,
              DropoutSite dropout)
      : x_(x),
        y_{x.batch, width},
        group_(parameters.begin_group()),
        linear_(parameters, name, x.width, width, deviation_before_relu(x.width), /*biased=*/true),
        dropout_(dropout) {}

  std::vector<GroupId> groups() const override { return {group_}; }
  Footprint footprint() const override {
    return {.output = y_.bytes(), .saved = y_.bytes(), .backward_scratch = dropout_.drops() ? y_.bytes() : 0};
  }

  void forward(const Pass& pass) const override {
    const Tensor z = y_.in(pass.saved);
    const Tensor y = y_.in(pass.output);
    linear_.forward(pass, x_.in(pass.input), z);
    if (y.empty()) return;
    pass.kernels.rectify(z, z, y);
    dropout_.forward(pass, y);
  }

  void backward(const Pass& pass) const override {
    const Tensor z = y_.in(pass.saved);
    const Tensor d_z = z;
    pass.kernels.rectify(z, dropout_.backward(pass, y_.in(pass.d_output), y_.in(pass.scratch)), d_z);
    linear_.backward_weights(pass, x_.in(pass.input), d_z);
    linear_.backward_input(pass, d_z, x_.in(pass.d_input));
  }

 private:
  Features x_, y_;
  GroupId group_;
  Linear linear_;
  DropoutSite dropout_;
};

// The logits of the classes, and their cross-entropy.
class Classifier final : public Unit {
 public:
  Classifier(ParameterList& parameters, const Features& x, Index classes)
      : x_(x),
        logits_{x.batch, classes},
        group_(parameters.begin_group()),
        // Small logits make all classes about equally likely at first.
        linear_(parameters, "output", x.width, classes, deviation_before_relu(x.width) / 4, /*biased=*/true) {
  }

  std::vector<GroupId> groups() const override { return {group_}; }
  Footprint footprint() const override {
    return {.forward_scratch = logits_.bytes(), .backward_scratch = logits_.bytes()};
  }

  void forward(const Pass& pass) const override { score(pass); }

  void backward(const Pass& pass) const override {
    const ConstTensor d_logits = score(pass);
    linear_.backward_weights(pass, x_.in(pass.input), d_logits);
    linear_.backward_input(pass, d_logits, x_.in(pass.d_input));
  }

 private:
  // Fills in the hits and the losses, and returns the gradient of the logits.
  ConstTensor score(const Pass& pass) const {
    const MicroBatch& batch = pass.batch;
    const Tensor logits = logits_.in(pass.scratch);
    linear_.forward(pass, x_.in(pass.input), logits);
    pass.kernels.mark_hits(logits, batch.targets, batch.hits);
    pass.kernels.cross_entropy(logits, batch.targets, batch.loss_gradient, batch.losses);
    return logits;
  }

  Features x_, logits_;
  GroupId group_;
  Linear linear_;
};

}  // namespace

Model make_convnet(const Settings& settings, Index micro_batch, Precision precision, RandomKey dropout_key) {
  const ConvnetSettings& sizes = settings.convnet;
  const auto dropout = [&](const std::string& name, double rate) {
    return DropoutSite(dropout_key, name, rate, /*rows_per_sample=*/1);
  };
  Model model;
  // A multiply-add is 2 FLOPs in each of three products, except that the pixels need no gradient.
  const auto add = [&](std::unique_ptr<Unit> unit, Index multiply_adds) {
    model.unit_flops.push_back((model.units.empty() ? 4 : 6) * static_cast<double>(multiply_adds));
    model.flops_per_token += model.unit_flops.back();
    model.units.push_back(std::move(unit));
  };

  Features x{{micro_batch, 1, precision}, sizes.image.size()};
  for (const ops::Convolution& layer : sizes.convolutions()) {
    const std::string name = "convolutions." + std::to_string(model.units.size());
    add(std::make_unique<ConvolutionLayer>(model.parameters, name, layer, x.batch, model.units.empty(),
                                           dropout(name, sizes.convolution_dropout)),
        layer.convolved().size() * layer.patch_size());
    x.width = layer.pooled().size();
  }
  for (std::size_t number = 0; number < sizes.linear.size(); ++number) {
    const std::string name = "linear." + std::to_string(number);
    const Index width = sizes.linear[number];
    add(std::make_unique<HiddenLayer>(model.parameters, name, x, width, dropout(name, settings.dropout)),
        x.width * width);
    x.width = width;
  }
  add(std::make_unique<Classifier>(model.parameters, x, sizes.classes), x.width * sizes.classes);
  return model;
}

}  // namespace lockstep::model
