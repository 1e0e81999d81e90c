#pragma once

#include <optional>
#include <string>

#include "core/log.hpp"
#include "forecast/auto_layout.hpp"
#include "forecast/search.hpp"

namespace lockstep::forecast {

// All that `lockstep plan` has found.
struct Report {
  struct Phase {
    Index peak_bytes;
    double step_seconds;
  };

  Job job;  // in the phase that takes the most memory, which `forecast` is of
  Index phase = 0;
  std::vector<Phase> phases;  // that the run reaches
  std::string input;          // every effective setting, as a parameter file
  Cluster cluster;
  Rates rates;
  std::string measured_where;  // completes "measured ..."
  AutoLayout automatic;        // what `job` has for the keys that are auto, ...
  Rates choice_rates;          // ... and the rates that were known for that
  Forecast forecast;
  Index image_bytes = 0;  // of the data, which each node holds once
  // With --memory.
  std::optional<Index> bytes_per_rank;
  Fitting fitting;
  std::string advice;  // if nothing fits

  // Those that are part of a rank's peak, since it has nobody to share them with.
  Index own_image_bytes() const;
};

// Nothing if no key is auto. `rates` are those that were known, without the assumed ones.
void print_choice(const Log& log, const AutoLayout& layout, std::optional<Index> bytes_per_rank,
                  const Rates& rates);

void print_report(const Log& log, const Report& report);
std::string to_json(const Report& report);

}  // namespace lockstep::forecast
