#include "interchange/tensor_names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

namespace lockstep::interchange {
namespace {

void add_counterparts(const model::Parameter& parameter, const model::Settings& settings,
                      const model::Architecture& theirs, std::vector<Counterpart>& all) {
  // layers.3.mlp.up.weight has the layer "3.", the module "mlp.up" and the kind ".weight".
  constexpr std::string_view kLayers = "layers.";
  std::string module = parameter.name;
  std::string layer;
  if (module.starts_with(kLayers)) {
    layer = module.substr(kLayers.size(), module.find('.', kLayers.size()) + 1 - kLayers.size());
    module.erase(0, kLayers.size() + layer.size());
  }
  const std::string kind = module.ends_with(".bias") ? ".bias" : ".weight";
  if (module.ends_with(kind)) module.resize(module.size() - kind.size());

  const Index rows = parameter.shape.front();
  const bool is_vector = parameter.shape.size() == 1;
  const auto add = [&](std::string name, Range range) {
    all.push_back({std::move(name), parameter.name, range, parameter.size() / rows, is_vector,
                   /*is_transposed=*/theirs.transposes_blocks && !is_vector && !layer.empty()});
  };
  if (module == "output") return add(kOutputName, {0, rows});
  if (!theirs.modules.contains(module))
    throw std::logic_error(
        fmt::format("the architecture {} has no name for {}", theirs.type, parameter.name));
  const std::vector<std::string>& names = theirs.modules.at(module);
  const std::string stem = theirs.prefix + (layer.empty() ? "" : theirs.layers + layer);
  if (names.size() == 1) return add(stem + names[0] + kind, {0, rows});
  const Index queries = settings.query_width();
  add(stem + names[0] + kind, {0, queries});
  add(stem + names[1] + kind, {queries, queries + settings.kv_width()});
  add(stem + names.at(2) + kind, {queries + settings.kv_width(), rows});
}

}  // namespace

std::vector<Index> Counterpart::shape() const {
  if (is_vector) return {rows.size()};
  if (is_transposed) return {cols, rows.size()};
  return {rows.size(), cols};
}

std::vector<Counterpart> counterparts(const model::Settings& settings,
                                      const model::Architecture& architecture) {
  const model::ParameterList parameters = model::make_model(settings).parameters;
  std::vector<Counterpart> all;
  for (model::ParameterId id = 0; id < parameters.count(); ++id)
    add_counterparts(parameters[id], settings, architecture, all);
  return all;
}

}  // namespace lockstep::interchange
