#include "interchange/tensor_names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

namespace lockstep::interchange {
namespace {

constexpr Index kMostOfAnExpert = 6;  // tensors

// What ends its name there. A block's tensor that is neither a weight nor a bias has the module's own name.
const char* kind_of(const std::string& parameter) {
  if (parameter.ends_with(".bias")) return ".bias";
  return parameter.ends_with(".weight") || !parameter.starts_with("layers.") ? ".weight" : "";
}

void add_counterparts(const model::Parameter& parameter, const model::Settings& settings,
                      const model::Architecture& theirs, std::vector<Counterpart>& all) {
  using Experts = model::Architecture::Experts;
  const Experts experts = parameter.expert ? theirs.experts : Experts::apart;
  std::string kind = kind_of(parameter.name);
  const std::string module = parameter.name.substr(0, parameter.name.rfind(kind));
  if (experts == Experts::interleaved) kind = kind == ".bias" ? "_bias" : "";
  const std::vector<std::string> names = theirs.names_of(module);
  if (names.empty())
    throw std::logic_error(
        fmt::format("the architecture {} has no name for {}", theirs.type, parameter.name));

  const Index rows = parameter.shape.front();
  const bool is_vector = parameter.shape.size() == 1;
  const auto add = [&](const std::string& name, Range range) {
    // A stack takes turns with the other tensors of its experts.
    const bool is_stacked = experts != Experts::apart;
    const auto last = all.rbegin() + std::min<Index>(std::ssize(all), is_stacked ? kMostOfAnExpert : 1);
    const auto found = std::ranges::find(all.rbegin(), last, name, &Counterpart::name);
    if (found != last) return found->pieces.push_back({parameter.name, range});
    all.push_back({name,
                   {{parameter.name, range}},
                   parameter.size() / rows,
                   is_vector,
                   (theirs.transposes_blocks || experts == Experts::interleaved) && !is_vector &&
                       module.starts_with("layers."),
                   is_stacked ? settings.experts.count : 0,
                   /*is_depthwise=*/parameter.shape.size() == 3,
                   experts == Experts::interleaved});
  };
  const auto [queries, keys, values] = settings.qkv_rows();
  // Head by head, its rows in each of the parts that begin at `firsts`.
  const auto interleave = [&](std::initializer_list<Index> firsts) {
    for (Index head = 0; head < settings.query_width(); head += settings.head_size) {
      for (const Index first : firsts)
        add(names[0] + kind, {first + head, first + head + settings.head_size});
    }
  };
  if (names.size() == 3) {
    settings.attention_gate ? interleave({settings.gate_width(), 0}) : add(names[0] + kind, queries);
    add(names[1] + kind, keys);
    add(names[2] + kind, values);
  } else if (module.ends_with(".attention.qkv") && theirs.interleaves_heads) {
    interleave({0, keys.begin, values.begin});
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
  if (stacked > 0 && is_vector) return {stacked, rows() / stacked};
  if (stacked > 0 && is_transposed) return {stacked, cols, rows() / stacked};
  if (stacked > 0) return {stacked, rows() / stacked, cols};
  if (is_vector) return {rows()};
  if (is_transposed) return {cols, rows()};
  if (is_depthwise) return {rows(), 1, cols};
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
