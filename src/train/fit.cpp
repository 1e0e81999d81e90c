#include "train/fit.hpp"

#include <fmt/core.h>

#include <string>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "ops/gpu.hpp"
#include "optim/optimizer.hpp"
#include "train/plan.hpp"

namespace lockstep::train {
namespace {

// Takes the savings one after the other, from the cheapest, and then more nodes, until the job fits.
std::string what_would_fit(Job job, Crowd crowd, Index available) {
  const bool on_gpus = ops::target == ops::Target::gpu;
  const char* const unit = on_gpus ? "GPU" : "node";
  if (ops::target != ops::Target::cpu) job.run.shared_memory = false;
  // The last rank's shards are the largest.
  const auto fits = [&] {
    return Plan(job, comm::Topology(crowd.ranks, job.run.shared_memory ? crowd.ranks_on_node : 1),
                crowd.ranks - 1)
               .memory()
               .total() <= available / crowd.ranks_on_node;
  };
  std::string changes;
  const auto change = [&](auto& setting, auto value, const char* text) {
    if (setting == value) return false;
    setting = value;
    changes += fmt::format("{}{}", changes.empty() ? " with " : ", ", text);
    return fits();
  };
  const bool may_shard = !optim::footprint(job.optimizer).compresses;
  if ((may_shard && change(job.zero.stage, 3, "zero.stage = 3")) ||
      change(job.train.micro_batch, 1, "train.micro_batch = 1") ||
      change(job.train.recompute, Recompute::full, "train.recompute = full")) {
    return "it would fit" + changes;
  }
  constexpr int kMostRanks = 1 << 16;
  while (crowd.ranks < kMostRanks) {
    crowd.ranks *= 2;
    if (fits())
      return fmt::format("it would fit on {} ranks, {} a {}{}", crowd.ranks, crowd.ranks_on_node, unit,
                         changes.empty() ? "" : "," + changes);
  }
  if (crowd.ranks_on_node == 1)
    return fmt::format("no number of such {}s would do, so make the model or model.sequence smaller", unit);
  return fmt::format("put fewer ranks on a {}{} or make the model smaller", unit,
                     on_gpus ? "," : ", with more threads each,");
}

}  // namespace

void check_fit(const Job& job, const Crowd& crowd, Index needed, Index available) {
  if (needed <= available) return;
  const Index parameters = Plan(job, crowd.ranks, 0).model.parameters.elements();
  throw SettingError("model.hidden",
                     fmt::format("makes, with {}, a model of {} parameters that needs {} for the {} on {}, "
                                 "where {} is available; {}",
                                 counted(job.model.layers, "layer"), format_count(parameters),
                                 format_bytes(needed), counted(crowd.ranks_on_node, "rank"), crowd.place,
                                 format_bytes(available), what_would_fit(job, crowd, available)));
}

}  // namespace lockstep::train
