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
  const auto add = [&](const std::string& name, Range range) {
    if (all.empty() || all.back().name != name)
      all.push_back({name,
                     {},
                     parameter.size() / rows,
                     is_vector,
                     theirs.transposes_blocks && !is_vector && !layer.empty()});
    all.back().pieces.push_back({parameter.name, range});
  };
  if (module == "output") return add(theirs.output + kind, {0, rows});
  if (!theirs.modules.contains(module))
    throw std::logic_error(
        fmt::format("the architecture {} has no name for {}", theirs.type, parameter.name));
  const std::vector<std::string>& names = theirs.modules.at(module);
  const std::string stem = theirs.prefix + (layer.empty() ? "" : theirs.layers + layer);
  const Index keys = settings.query_width();
  const Index values = keys + settings.kv_width();
  if (names.size() == 3) {
    add(stem + names[0] + kind, {0, keys});
    add(stem + names[1] + kind, {keys, values});
    add(stem + names[2] + kind, {values, rows});
  } else if (module == "attention.qkv" && theirs.interleaves_heads) {
    for (Index head = 0; head < keys; head += settings.head_size) {
      for (const Index first : {head, keys + head, values + head})
        add(stem + names[0] + kind, {first, first + settings.head_size});
    }
  } else {
    add(stem + names[0] + kind, {0, rows});
  }
}

}  // namespace

Index Counterpart::rows() const {
  Index count = 0;
  for (const Piece& piece : pieces) count += piece.rows.size();
  return count;
}

std::vector<Index> Counterpart::shape() const {
  if (is_vector) return {rows()};
  if (is_transposed) return {cols, rows()};
  return {rows(), cols};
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
