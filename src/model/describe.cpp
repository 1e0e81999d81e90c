#include "model/describe.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "core/quantity.hpp"

namespace lockstep::model {
namespace {

std::string describe_heads(const Settings& settings) {
  std::string text = counted(settings.heads, "head");
  if (settings.query_width() != settings.hidden) text += fmt::format(" of size {}", settings.head_size);
  if (settings.kv_heads != settings.heads)
    text += fmt::format(" ({} for keys and values)", settings.kv_heads);
  return text;
}

std::string describe_positions(const Settings& settings) {
  if (settings.positions == Positions::learned) return counted(settings.max_positions, "learned position");
  std::string text = fmt::format("rotary positions (theta {}", settings.rotary_theta);
  if (settings.rotary_share != 1) text += fmt::format(", share {}", settings.rotary_share);
  if (settings.rotary_factor != 1) text += fmt::format(", factor {}", settings.rotary_factor);
  return text + ")";
}

std::string describe_convnet(const ConvnetSettings& settings) {
  std::string text;
  for (const ops::Convolution& layer : settings.convolutions()) {
    text += fmt::format("{0}x{0} convolution{1} to {2}, ", layer.kernel,
                        layer.pool > 1 ? fmt::format(" and {0}x{0} pooling", layer.pool) : "",
                        layer.pooled().text());
  }
  std::vector<Index> widths = settings.linear;
  widths.push_back(settings.classes);
  return text + fmt::format("linear to {}", fmt::join(widths, ", "));
}

}  // namespace

std::string describe_shape(const Settings& settings, Index parameters) {
  if (settings.takes_images()) {
    return fmt::format("convnet of {} parameters: images of {}, {} classes", format_count(parameters),
                       settings.convnet.image.text(), settings.convnet.classes);
  }
  return fmt::format("{} of {} parameters: {}, hidden {}, {}, sequence {}, vocabulary {}",
                     settings.family == Family::gpt ? "GPT" : "Llama", format_count(parameters),
                     counted(settings.layers, "layer"), settings.hidden, describe_heads(settings),
                     settings.sequence, settings.vocabulary);
}

std::string describe_layers(const Settings& settings) {
  if (settings.takes_images()) return describe_convnet(settings.convnet);
  constexpr std::array kActivations = {"GELU (tanh)", "GELU", "squared ReLU", "SwiGLU"};
  constexpr std::array kBiases = {"biases", "no biases", "QKV biases", "attention biases", "MLP biases"};
  return fmt::format("{}, {}, {} of width {}, {}, {} output",
                     settings.norm == NormKind::rms ? "RMS norm" : "layer norm", describe_positions(settings),
                     kActivations[static_cast<int>(settings.activation)], settings.ffn_hidden,
                     kBiases[static_cast<int>(settings.biases)], settings.tied ? "tied" : "untied");
}

}  // namespace lockstep::model
