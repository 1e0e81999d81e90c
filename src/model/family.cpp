#include "model/family.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "core/error.hpp"
#include "model/freezing.hpp"
#include "model/tensor_parts.hpp"

namespace lockstep::model {

namespace {

// A family's mistakes, which would otherwise show only when a run saves.
void check_parameters(const ParameterList& parameters, const Family& family) {
  std::set<std::string_view> names;
  for (const Parameter& parameter : parameters) {
    const bool is_empty = parameter.whole_size() < 1;
    if (names.insert(parameter.name).second && !is_empty) continue;
    throw std::logic_error(fmt::format("the family {} makes {} {}", family.name,
                                       is_empty ? "an empty tensor" : "two tensors named", parameter.name));
  }
}

}  // namespace

std::vector<std::string> Architecture::names_of(const std::string& module) const {
  if (module == "output") return {output};
  constexpr std::string_view kLayers = "layers.";
  const std::size_t within = module.starts_with(kLayers) ? module.find('.', kLayers.size()) + 1 : 0;
  std::string own = module.substr(within);
  std::string expert;
  constexpr std::string_view kExperts = ".experts.";
  if (const std::size_t at = own.find(kExperts); at != std::string::npos) {
    const std::size_t begin = at + kExperts.size();
    expert = own.substr(begin, own.find('.', begin) - begin);
    own.replace(begin, expert.size(), "*");
  }
  const auto found = modules.find(own);
  if (found == modules.end()) return {};
  std::vector<std::string> names = found->second;
  for (std::string& name : names) {
    if (const std::size_t star = name.find('*'); star != std::string::npos) name.replace(star, 1, expert);
    name.insert(
        0, within == 0 ? prefix : prefix + layers + module.substr(kLayers.size(), within - kLayers.size()));
  }
  return names;
}

double Settings::own(std::string_view key) const {
  if (std::ranges::count(family->keys, key, &OwnKey::name) == 0)
    throw std::logic_error(
        fmt::format("the family {} reads {}, which is not among its keys", family->name, key));
  return own_keys.find(key)->second;
}

Model make_model(const Settings& settings, const Layout& layout) {
  if (layout.tensor_ranks.ranks() > 1) {
    const auto [key, most] = make_model(settings, {.only_decodes = layout.only_decodes}).tensor_limit;
    if (layout.tensor_ranks.ranks() > most) {
      throw SettingError(
          "parallel.tensor",
          fmt::format("is more than {0} = {1}, and each rank needs at least one of those; use at "
                      "most {1}, and parallel.pipeline or zero.stage = 3 to save more memory",
                      key, most));
    }
  }
  Model model;
  const BatchShape batch{layout.micro_batch, settings.sequence, layout.precision, layout.target};
  const bool has_parts = layout.target == ops::Target::cpu && !layout.only_decodes;
  Builder builder{model,
                  settings,
                  layout,
                  batch,
                  {layout.tensor_ranks, layout.only_decodes, has_parts ? tensor_parts(settings) : 1}};
  if (!builder.parallel.keeps_bits()) model.parameters.mark_blocks_cut();
  const Family& family = *settings.family;
  family.build(builder);
  check_parameters(model.parameters, family);
  train_only_adapters(settings, model);
  freeze(model.parameters, settings.freeze);
  for (const double flops : flops_by_unit(model)) model.flops_per_token += flops;
  if (!builder.parallel.is_first()) model.parameters.mark_copies(Axis::tensor);
  return model;
}

}  // namespace lockstep::model
