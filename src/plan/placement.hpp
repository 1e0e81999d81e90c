#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/processors.hpp"

// Which cores and which GPU each rank of a node gets. Nothing here asks the system, or changes it.
namespace lockstep::plan {

struct Core {
  Processors processors;
  int domain = 0;  // NUMA
};

// A rank as it was started.
struct Binding {
  Processors given;    // by the launcher
  Processors allowed;  // by its control group
  // All that the job has on the node, if `given` may be only the launcher's default; or else none.
  Processors unbound;
};

// The cores that have any of `processors`, each with only those, domain by domain.
std::vector<Core> cores_within(std::span<const Core> node, const Processors& processors);

// The processors of each rank. A binding stands unless ranks share cores, a default has left cores idle, or
// the ranks are spread over more domains than need be. Then they get equal runs of neighbouring cores.
std::vector<Processors> divide_cores(std::span<const Core> node, std::span<const Binding> ranks);

struct ThreadCount {
  int threads;
  double processors;  // the rank's, each divided among the ranks that have it
};

// One for each core, or as many as were asked for if there are processors for them. `quota` is the control
// group's limit for the whole node, in processors.
ThreadCount count_threads(std::span<const Core> node, std::span<const Processors> ranks, int rank,
                          std::optional<int> asked, std::optional<double> quota);

// The number of each rank's GPU, given the processors near each GPU. No GPU gets a second rank before all
// have one.
std::vector<int> assign_gpus(std::span<const Processors> ranks, std::span<const Processors> gpus);

}  // namespace lockstep::plan
