#include "model/gpt.hpp"

#include "model/units.hpp"

namespace lockstep::model {

Model make_gpt(const Settings& settings, Index micro_batch, Precision precision, RandomKey dropout_key) {
  const Stream stream{{micro_batch, settings.sequence, precision}, settings.hidden};
  Model model;
  ParameterList& parameters = model.parameters;
  const TokenTable table{parameters.begin_group(Formed::in_parts),
                         parameters.add("embedding.tokens", {settings.vocabulary, settings.hidden},
                                        {.deviation = static_cast<float>(settings.init_std)})};
  model.units.push_back(std::make_unique<Embedding>(parameters, settings, stream, table, dropout_key));
  for (Index layer = 0; layer < settings.layers; ++layer) {
    model.units.push_back(std::make_unique<Block>(parameters, "layers." + std::to_string(layer), settings,
                                                  stream, dropout_key));
  }
  model.units.push_back(std::make_unique<Head>(parameters, settings, stream, table));

  const Index per_hidden =
      settings.layers * (4 * settings.hidden + 2 * settings.ffn_hidden + settings.sequence) +
      settings.vocabulary;
  model.flops_per_token = 6.0 * settings.hidden * per_hidden;
  return model;
}

}  // namespace lockstep::model
