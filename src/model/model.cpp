#include "model/model.hpp"

#include <numeric>

#include "model/convnet.hpp"
#include "model/units.hpp"

namespace lockstep::model {
namespace {

// A multiply-add in the forward pass is 2 FLOPs there, and 4 in the backward pass.
std::vector<double> unit_flops(const Settings& settings) {
  const Index attention_weights = 2 * (settings.query_width() + settings.kv_width()) * settings.hidden;
  const Index mlp_weights = (settings.gated() ? 3 : 2) * settings.ffn_hidden * settings.hidden;
  // Two products, each over half of the sequence on average.
  const Index scores_and_mixing = settings.sequence * settings.query_width();
  std::vector<double> flops(settings.layers + 2, 6.0 * (attention_weights + mlp_weights + scores_and_mixing));
  flops.front() = 0;
  flops.back() = 6.0 * settings.vocabulary * settings.hidden;
  return flops;
}

}  // namespace

Model make_model(const Settings& settings, Index micro_batch, Precision precision, RandomKey dropout_key,
                 const Split& split) {
  check_split(settings, split);
  if (settings.takes_images()) return make_convnet(settings, micro_batch, precision, dropout_key);
  const Stream stream{{micro_batch, settings.sequence, precision}, settings.hidden};
  Model model{.unit_flops = unit_flops(settings)};
  model.flops_per_token = std::accumulate(model.unit_flops.begin(), model.unit_flops.end(), 0.0);
  ParameterList& parameters = model.parameters;
  const Table tokens = add_table(parameters, "embedding.tokens", settings.vocabulary, settings, split);
  model.units.push_back(
      std::make_unique<Embedding>(parameters, settings, stream, split, tokens, dropout_key));
  for (Index layer = 0; layer < settings.layers; ++layer) {
    model.units.push_back(std::make_unique<Block>(parameters, "layers." + std::to_string(layer), settings,
                                                  stream, split, dropout_key));
  }
  model.units.push_back(std::make_unique<Head>(parameters, settings, stream, split, tokens));
  if (split.line.rank > 0) parameters.mark_whole_ones_copies();
  return model;
}

}  // namespace lockstep::model
