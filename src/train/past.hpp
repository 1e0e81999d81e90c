#pragma once

#include <string>
#include <vector>

#include "core/index.hpp"

namespace lockstep::train {

// What has changed behind a key, whose own value may be the same.
struct DataChange {
  std::string key;
  std::string finding;  // continues "data.path = web "
};

// The run that a job would continue, for its input to be compared with.
struct Past {
  std::string input;  // every effective setting, as a parameter file
  Index step = 0;
  Index planned_steps = 0;  // where train.steps followed another key
  std::vector<DataChange> data_changes;
  std::vector<std::string> spent_permissions;
};

// What accepting a job's input has found.
struct Resumption {
  std::vector<std::string> notes;  // on the changes that matter
  // The keys that the parameter file has permitted once, and that it does not permit again while it names
  // them.
  std::vector<std::string> spent_permissions;
};

}  // namespace lockstep::train
