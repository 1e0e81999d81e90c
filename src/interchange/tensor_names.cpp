#include "interchange/tensor_names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

namespace lockstep::interchange {
namespace {

void add_counterparts(const model::Parameter& parameter, const model::Settings& settings,
                      const model::Architecture& theirs, std::vector<Counterpart>& all) {
  const std::string kind = parameter.name.ends_with(".bias") ? ".bias" : ".weight";
  const std::string module = parameter.name.substr(0, parameter.name.rfind(kind));
  const std::vector<std::string> names = theirs.names_of(module);
  if (names.empty())
    throw std::logic_error(
        fmt::format("the architecture {} has no name for {}", theirs.type, parameter.name));

  const Index rows = parameter.shape.front();
  const bool is_vector = parameter.shape.size() == 1;
  const auto add = [&](const std::string& name, Range range) {
    if (all.empty() || all.back().name != name)
      all.push_back({name,
                     {},
                     parameter.size() / rows,
                     is_vector,
                     theirs.transposes_blocks && !is_vector && module.starts_with("layers.")});
    all.back().pieces.push_back({parameter.name, range});
  };
  const Index keys = settings.query_width();
  const Index values = keys + settings.kv_width();
  if (names.size() == 3) {
    add(names[0] + kind, {0, keys});
    add(names[1] + kind, {keys, values});
    add(names[2] + kind, {values, rows});
  } else if (module.ends_with(".attention.qkv") && theirs.interleaves_heads) {
    for (Index head = 0; head < keys; head += settings.head_size) {
      for (const Index first : {head, keys + head, values + head})
        add(names[0] + kind, {first, first + settings.head_size});
    }
  } else {
    add(names[0] + kind, {0, rows});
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
