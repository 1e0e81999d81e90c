#pragma once

#include <span>
#include <string>
#include <vector>

#include "model/unit.hpp"

// Which tensors are not trained, and the work that this saves.
namespace lockstep::model {

// Freezes each tensor whose name, or the part of it before a dot, matches one of these fnmatch patterns.
// Throws SettingError if a pattern matches nothing, or if nothing is left to train.
void freeze(ParameterList& parameters, std::span<const std::string> patterns);

// Settles Parameter::quantised. Throws SettingError if no matrix can be, or if ranks would cut a block.
void quantise_frozen(ParameterList& parameters, std::optional<Precision> weights);

// The unit at which the backward pass ends. The last unit's also computes the losses, so it runs in any case.
Index lowest_trained(const Model& model);

// What a training step computes for a token in each unit, without recomputation.
std::vector<double> flops_by_unit(const Model& model);

}  // namespace lockstep::model
