#include "forecast/dry_run.hpp"

#include <functional>
#include <utility>

#include "forecast/kernel_clock.hpp"
#include "forecast/kernel_work.hpp"

namespace lockstep::forecast {
namespace {

Memory unread(Index bytes) {
  alignas(256) static std::byte origin;
  return {&origin, bytes};
}

}  // namespace

DryRun::DryRun(const plan::Plan& plan, const Group& parts, const Cluster& cluster, const Rates& rates)
    : plan_(plan),
      parts_(parts),
      kernels_(make_kernel_clock(cluster, rates, kernel_seconds_)),
      weights_(plan.model.parameters.count()),
      gradients_(weights_.size()) {
  const Memory per_token = unread(plan.tokens_per_micro_batch * Index{sizeof(float)});
  const ops::TokenIds ids = vector_of<std::int32_t>(per_token);
  batch_.fields = {ids, ids, ids, {}, ids};
  batch_.metrics = {vector_of<float>(per_token).data, model::Objective::kMostMetrics, ids.size, 0};
  batch_.training = true;
  const zero::Sharding& sharding = plan.sharding;
  for (model::GroupId group = 0; group < sharding.layout().group_count(); ++group) {
    sharding.layout().bind(group, unread(0), sharding.precision(), weights_);
    if (group < sharding.layout().trained_groups())
      sharding.layout().bind(group, unread(0), sharding.gradient_precision(group), gradients_);
  }
}

Memory DryRun::at(plan::MemoryPlan::Slot slot) const { return unread(plan_.training.memory.bytes(slot)); }

Cost DryRun::cost_of(const plan::action::Forward& action) {
  action.run({.kernels = *kernels_, .batch = batch_, .weights = weights_, .peers = this},
             std::bind_front(&DryRun::at, this));
  return take_cost(Part::forward);
}

Cost DryRun::cost_of(const plan::action::Backward& action) {
  action.run(
      {.kernels = *kernels_, .batch = batch_, .weights = weights_, .gradients = gradients_, .peers = this},
      std::bind_front(&DryRun::at, this));
  return take_cost(Part::backward);
}

Cost DryRun::take_cost(Part computing) {
  timeline_.spend(computing, std::exchange(kernel_seconds_, 0));
  return timeline_.take_cost();
}

// A unit waits for each of its collectives at once.
comm::Request DryRun::exchange(const Transfer& transfer) {
  timeline_.finish(Part::tensor, transfer);
  return {};
}

comm::Request DryRun::start(const comm::ReduceScatter& operands) {
  return exchange(parts_.reduce_scatter({1.0 * operands.term.cols, operands.term.precision}));
}

comm::Request DryRun::start(const comm::AllGather& operands) {
  return exchange(parts_.all_gather(size_of(operands.whole)));
}

comm::Request DryRun::start(const comm::Allreduce& operands) {
  return exchange(parts_.allreduce(operands.values.cols, operands.values.precision));
}

comm::Request DryRun::start(const comm::Broadcast& operands) {
  return exchange(parts_.all_gather(size_of(operands.values)));
}

}  // namespace lockstep::forecast
