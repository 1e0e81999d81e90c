#pragma once

#include <optional>
#include <string>
#include <vector>

#include "app/commands.hpp"
#include "forecast/layouts.hpp"
#include "forecast/rates.hpp"

namespace lockstep::app {

constexpr int kMostPlannedThreads = 4096;

// The command line of `lockstep plan`.
struct PlanRequest {
  std::string input;
  std::vector<std::string> overrides;
  forecast::Cluster cluster{};
  bool has_threads = false;
  std::optional<Index> bytes_per_rank;
  std::string rates_file;
  forecast::Rates rates;  // those that were given
  bool json = false;

  forecast::Keys overridden_keys() const;
};

// Sets ops::target too. Nothing if it has printed the help. Throws InputError.
std::optional<PlanRequest> read_plan_request(const Invocation& invocation);

}  // namespace lockstep::app
