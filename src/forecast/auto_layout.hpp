#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "forecast/search.hpp"

namespace lockstep::forecast {

struct AutoRequest {
  // What the checkpoint that the job resumes from has.
  struct Resumed {
    Parallel parallel;
    Index step;
    Index error_ranks;
  };

  Job job;                             // with the plainest values of ...
  std::vector<std::string_view> keys;  // ... these, which are auto
  Cluster cluster;
  std::optional<Index> bytes_per_rank;
  std::optional<Resumed> resumed;
};

struct AutoLayout {
  std::vector<Choice> choices;  // one for each key
  std::vector<std::string> notes;
  // If no layout fits, it continues "key = auto ", and the choices are those for ample memory.
  std::string misfit;
};

// The fastest layout that fits in all the phases ahead, and has the bits of the checkpoint's. A new run takes
// the bits of the plainest layout if it can, since any number of ranks can keep those. The result depends on
// the arguments alone. Throws SettingError if no memory would help.
AutoLayout choose_layout(const AutoRequest& request, const Rates& rates);

}  // namespace lockstep::forecast
