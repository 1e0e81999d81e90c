#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "plan/job.hpp"

namespace lockstep::input {

// Whether model.from passes a key on. The other [model] keys say how a run trains, and not what its weights
// compute.
bool is_shape(std::string_view name);

// The [model] keys of saved weights.
struct ModelShape {
  std::string source;                                      // for messages
  std::map<std::string, std::string, std::less<>> values;  // by section.key, in their canonical spelling
  std::map<std::string, std::string, std::less<>> others;  // likewise, those that are no shape
  std::set<std::string, std::less<>> derived;              // the keys whose values follow from others
  model::Settings settings;
  StoredTypes stored_types;
  // Of a config.json, what a run does not take: by key, the rates above 0; and members without an effect.
  std::map<std::string, double> dropout;
  std::vector<std::string> warnings;
};

// The shape of model.from. Of the job, only that key, lora.rank, run.dir and run.resume_from are settled.
using FindShape = std::function<ModelShape(const Job& job)>;

// A key's value in a file that is not a parameter file.
struct Translated {
  std::string value;
  std::string place;  // config.json: "n_layer"
};

// Applies the keys' defaults, ranges and checks. Throws InputError.
ModelShape settle_shape(const std::string& source, const std::map<std::string, Translated>& given);

}  // namespace lockstep::input
