#include "model/freezing.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "core/error.hpp"

namespace lockstep::model {
namespace {

bool covers(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         ::fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

}  // namespace

std::vector<ParameterId> matching(const ParameterList& parameters, const std::string& pattern,
                                  const char* key) {
  const Index count = parameters.count();
  std::vector<ParameterId> found;
  for (ParameterId id = 0; id < count; ++id) {
    if (covers(pattern, parameters[id].name)) found.push_back(id);
  }
  if (!found.empty()) return found;
  throw SettingError(
      key,
      fmt::format("has {}, which matches no tensor; use a checkpoint's names, such as {}, {} or {}, or the "
                  "part of one before a dot, in which * stands for anything",
                  pattern, parameters[0].name, parameters[count / 2].name, parameters[count - 1].name));
}

void freeze(ParameterList& parameters, std::span<const std::string> patterns) {
  for (const std::string& pattern : patterns) {
    for (const ParameterId id : matching(parameters, pattern, "model.freeze")) parameters[id].trained = false;
  }
  if (parameters.trained_elements() == 0) {
    throw SettingError("model.freeze",
                       "leaves no tensor to train; freeze fewer, or score the model with `lockstep eval`");
  }
}

void quantise_frozen(ParameterList& parameters, std::optional<Precision> weights) {
  if (!weights) return;
  bool any = false;
  for (ParameterId id = 0; id < parameters.count(); ++id) {
    Parameter& parameter = parameters[id];
    if (!parameter.trained) parameter.quantised = quantised_as(parameter, weights);
    any = any || parameter.quantised;
  }
  if (any) return;
  throw SettingError("model.frozen_weights",
                     fmt::format("finds no frozen matrix whose rows are a multiple of {} long; remove it, or "
                                 "give lora.rank or model.freeze",
                                 kQuantisedBlock));
}

Index lowest_trained(const Model& model) {
  const auto trains = [&](const auto& unit) {
    return std::ranges::any_of(unit->groups(), [&](GroupId group) { return model.parameters.trains(group); });
  };
  return std::find_if(model.units.begin(), model.units.end() - 1, trains) - model.units.begin();
}

std::vector<double> flops_by_unit(const Model& model) {
  const Index lowest = lowest_trained(model);
  std::vector<double> flops;
  for (const auto& unit : model.units) {
    double all = unit->flops_per_token();
    for (const GroupId group : unit->groups()) {
      const Range members = model.parameters.members(group);
      for (ParameterId id = members.begin; id < members.end; ++id)
        all -= model.parameters[id].trained ? 0 : unit->gradient_flops(model.parameters[id]);
    }
    // An embedding has matrices, and no products to leave out.
    flops.push_back(std::ssize(flops) < lowest ? unit->forward_flops() : std::max(all, 0.0));
  }
  return flops;
}

}  // namespace lockstep::model
