#pragma once

#include <span>
#include <string>
#include <vector>

#include "model/unit.hpp"

// Which tensors are not trained, and the work that this saves.
namespace lockstep::model {

// The tensors whose name, or the part of it before a dot, matches an fnmatch pattern. If there is none, it
// throws a SettingError that blames `key`.
std::vector<ParameterId> matching(const ParameterList& parameters, const std::string& pattern,
                                  const char* key);

// Freezes what those patterns match. Throws SettingError if nothing is left to train.
void freeze(ParameterList& parameters, std::span<const std::string> patterns);

// Settles Parameter::quantised. Throws SettingError if no matrix can be, or if ranks would cut a block.
void quantise_frozen(ParameterList& parameters, std::optional<Precision> weights);

// The unit at which the backward pass ends. The last unit's also computes the losses, so it runs in any case.
Index lowest_trained(const Model& model);

// What a training step computes for a token in each unit, without recomputation.
std::vector<double> flops_by_unit(const Model& model);

}  // namespace lockstep::model
