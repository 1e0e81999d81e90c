// An image classifier: convolutions, hidden linear layers, and the linear layer that gives the logits.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <string>

#include "model/family.hpp"

// What passes between a convnet's units is [samples, features], with a sample's planes in PyTorch's order.
namespace lockstep::model::families {
namespace {

// He et al., 2015: a layer and its ReLU then keep the size of their input.
float deviation_before_relu(Index inputs) { return std::sqrt(2 / static_cast<float>(inputs)); }

// y = dropout(max pool(ReLU(x * weight + bias))).    weight: [filters, channels, kernel, kernel]
class ConvolutionLayer final : public Unit {
 public:
  // The first one reads the batch's pixels.
  ConvolutionLayer(const Builder& builder, const std::string& name, const ops::Convolution& layer)
      : layer_(layer),
        x_{builder.batch, layer.in.size()},
        y_{builder.batch, layer.pooled().size()},
        is_first_(builder.model.units.empty()),
        group_(builder.model.parameters.begin_group()),
        weight_(builder.model.parameters.add(name + ".weight",
                                             {layer.filters, layer.in.channels, layer.kernel, layer.kernel},
                                             {.deviation = deviation_before_relu(layer.patch_size())})),
        bias_(builder.model.parameters.add(name + ".bias", {layer.filters}, {})),
        dropout_(builder, name, builder.settings.convnet.convolution_dropout, /*rows_per_sample=*/1) {}

  // The pixels need no gradient.
  double flops_per_token() const override { return (is_first_ ? 2 : 3) * forward_flops(); }
  double forward_flops() const override { return 2.0 * layer_.convolved().size() * layer_.patch_size(); }
  double gradient_flops(const Parameter& weight) const override {
    return Unit::gradient_flops(weight) * layer_.convolved().area();
  }
  std::vector<GroupId> groups() const override { return {group_}; }

  Footprint footprint() const override {
    const Index scratch_bytes = measure(x_.batch, [&](Arena& arena) { scratch(arena); });
    return {.output = y_.bytes(),
            .saved = measure(x_.batch, [&](Arena& arena) { saved(arena); }),
            .forward_scratch = scratch_bytes,
            .backward_scratch = scratch_bytes};
  }
  Tensor output_in(const Pass& /*pass*/, Memory memory) const override { return y_.in(memory); }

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
            arena.tensor(dropout_.is_active() ? samples : 0, y_.width)};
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
    const ConstTensor pixels{reinterpret_cast<const std::byte*>(pass.batch[Field::pixels].data),
                             Precision::fp32, x_.batch.samples, x_.width, x_.width};
    if (!rounds_pixels()) return pixels;
    pass.kernels.convert(pixels, buffer);
    return buffer;
  }

  ops::Convolution layer_;
  Activations x_, y_;
  bool is_first_;
  GroupId group_;
  ParameterId weight_, bias_;
  DropoutSite dropout_;
};

// y = dropout(ReLU(x weight^T + bias))
class HiddenLayer final : public Unit {
 public:
  HiddenLayer(const Builder& builder, const std::string& name, Index inputs, Index width)
      : x_{builder.batch, inputs},
        y_{builder.batch, width},
        group_(builder.model.parameters.begin_group()),
        linear_(builder, name, inputs, width, deviation_before_relu(inputs), /*biased=*/true),
        dropout_(builder, name, builder.settings.dropout, /*rows_per_sample=*/1) {}

  double flops_per_token() const override { return 6.0 * x_.width * y_.width; }
  std::vector<GroupId> groups() const override { return {group_}; }
  Footprint footprint() const override {
    return {
        .output = y_.bytes(), .saved = y_.bytes(), .backward_scratch = dropout_.is_active() ? y_.bytes() : 0};
  }
  Tensor output_in(const Pass& /*pass*/, Memory memory) const override { return y_.in(memory); }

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
  Activations x_, y_;
  GroupId group_;
  Linear linear_;
  DropoutSite dropout_;
};

// The logits of the classes, and the objective.
class Classifier final : public Unit {
 public:
  Classifier(const Builder& builder, Index inputs)
      : x_{builder.batch, inputs},
        logits_{builder.batch, builder.settings.convnet.classes},
        parallel_(builder.parallel),
        objective_(*builder.settings.family->objective),
        group_(builder.model.parameters.begin_group()),
        // Small logits make all classes about equally likely at first.
        linear_(builder, "output", inputs, logits_.width, deviation_before_relu(inputs) / 4,
                /*biased=*/true) {}

  double flops_per_token() const override { return 6.0 * x_.width * logits_.width; }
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
  // Fills in the metrics, and returns the gradient of the logits.
  ConstTensor score(const Pass& pass) const {
    const Tensor logits = logits_.in(pass.scratch);
    linear_.forward(pass, x_.in(pass.input), logits);
    objective_.apply(pass, {logits, {0, logits.rows}, pass.batch.metric(0), 0, parallel_});
    return logits;
  }

  Activations x_, logits_;
  TensorParallel parallel_;
  const Objective& objective_;
  GroupId group_;
  Linear linear_;
};

void build_convnet(Builder& builder) {
  const ConvnetSettings& sizes = builder.settings.convnet;
  Index width = 0;
  for (const ops::Convolution& layer : sizes.convolutions()) {
    builder.add<ConvolutionLayer>("convolutions." + std::to_string(builder.model.units.size()), layer);
    width = layer.pooled().size();
  }
  for (std::size_t number = 0; number < sizes.linear.size(); width = sizes.linear[number++])
    builder.add<HiddenLayer>("linear." + std::to_string(number), width, sizes.linear[number]);
  builder.add<Classifier>(width);
  builder.model.layers = std::ssize(builder.model.units);
  builder.limit_tensor_ranks("model.channels", 1);
}

std::string describe_images(const Settings& settings) {
  return fmt::format("images of {}, {} classes", settings.convnet.image.text(), settings.convnet.classes);
}

std::string describe_convnet(const Settings& settings) {
  std::string text;
  for (const ops::Convolution& layer : settings.convnet.convolutions()) {
    text += fmt::format("{0}x{0} convolution{1} to {2}, ", layer.kernel,
                        layer.pool > 1 ? fmt::format(" and {0}x{0} pooling", layer.pool) : "",
                        layer.pooled().text());
  }
  std::vector<Index> widths = settings.convnet.linear;
  widths.push_back(settings.convnet.classes);
  return text + fmt::format("linear to {}", fmt::join(widths, ", "));
}

}  // namespace

Family convnet() {
  return {.name = "convnet",
          .title = "convnet",
          .data = DataKind::images,
          .objective = &objectives::classification(),
          .build = build_convnet,
          .describe_shape = describe_images,
          .describe_layers = describe_convnet,
          .size_key = "model.channels"};
}

}  // namespace lockstep::model::families
