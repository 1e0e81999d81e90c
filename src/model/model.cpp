#include "model/model.hpp"

#include "model/units.hpp"

namespace lockstep::model {
namespace {

// A multiply-add in the forward pass is 2 FLOPs there, and 4 in the backward pass.
double flops_per_token(const Settings& settings) {
  const Index attention_weights = 2 * (settings.query_width() + settings.kv_width()) * settings.hidden;
  const Index mlp_weights = (settings.gated() ? 3 : 2) * settings.ffn_hidden * settings.hidden;
  // Two products, each over half of the sequence on average.
  const Index scores_and_mixing = settings.sequence * settings.query_width();
  const Index multiply_adds = settings.layers * (attention_weights + mlp_weights + scores_and_mixing) +
                              settings.vocabulary * settings.hidden;
  return 6 * static_cast<double>(multiply_adds);
}

}  // namespace

Model make_model(const Settings& settings, Index micro_batch, Precision precision, RandomKey dropout_key) {
  const Stream stream{{micro_batch, settings.sequence, precision}, settings.hidden};
  Model model{.flops_per_token = flops_per_token(settings)};
  ParameterList& parameters = model.parameters;
  const Table tokens = add_table(parameters, "embedding.tokens", settings.vocabulary, settings);
  model.units.push_back(std::make_unique<Embedding>(parameters, settings, stream, tokens, dropout_key));
  for (Index layer = 0; layer < settings.layers; ++layer) {
    model.units.push_back(std::make_unique<Block>(parameters, "layers." + std::to_string(layer), settings,
                                                  stream, dropout_key));
  }
  model.units.push_back(std::make_unique<Head>(parameters, settings, stream, tokens));
  return model;
}

}  // namespace lockstep::model
