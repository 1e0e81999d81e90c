#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "comm/all_to_all.hpp"
#include "forecast/group.hpp"
#include "plan/plan.hpp"

namespace lockstep::forecast {

// For the kernels below: an address at which nothing is ever read.
Memory unread(Index bytes);

// Kernels that touch no operand, and only say how long they would take. `rates` must outlive them.
std::unique_ptr<ops::Kernels> make_kernel_clock(const Cluster& cluster, const Rates& rates,
                                                std::function<void(double seconds)> spend);

// Cores take turns at being the slower, and ranks that meet at every unit wait for that one each time. This
// is the share of their computing that it adds.
double unevenness(const Cluster& cluster, const comm::Mesh& mesh);

// Spends on a timeline what a unit's passes cost by calling them, with kernels and collectives that only
// count.
class DryRun final : private comm::Collectives {
 public:
  // The arguments must outlive it. `parts` are the ranks that share the plan's layers, and `expert_ranks` its
  // experts.
  DryRun(const plan::Plan& plan, const Group& parts, const Group& expert_ranks, const Cluster& cluster,
         const Rates& rates, Timeline& timeline);
  DryRun(const DryRun&) = delete;

  void run(const plan::action::Compute& action);

 private:
  comm::Request exchange(const Transfer& transfer);

  int rank() const override { return plan_.tensor.rank; }
  const comm::Topology& topology() const override { return plan_.tensor.topology; }
  comm::Request start(const comm::ReadTerms& /*operands*/) override { return {}; }
  comm::Request start(const comm::ExactReduceScatter& /*operands*/) override { return {}; }
  comm::Request start(const comm::ReduceScatter& operands) override;
  comm::Request start(const comm::AllGather& operands) override;
  comm::Request start(const comm::Allreduce& operands) override;
  comm::Request start(const comm::Broadcast& operands) override;
  comm::Request start(const comm::SendReceive& /*operands*/) override { return {}; }
  void progress() override {}
  void wait(comm::Request request, std::string_view awaited) override;
  void finish() override {}

  const plan::Plan& plan_;
  const Group& parts_;
  Timeline& timeline_;
  Part part_{};  // of the pass that is running
  std::unique_ptr<ops::Kernels> kernels_;
  std::unique_ptr<comm::AllToAll> expert_peers_;
  model::MicroBatch batch_{};
  std::vector<Tensor> weights_, gradients_;  // by ParameterId
};

}  // namespace lockstep::forecast
