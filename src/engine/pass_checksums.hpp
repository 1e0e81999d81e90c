#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/device.hpp"
#include "plan/plan.hpp"

namespace lockstep::engine {

// A checksum of all that each pass of one micro-batch gives on this rank: outputs, losses and gradients. The
// passes are numbered as they follow each other, through all pipeline stages: each unit forward, and then
// each backward. So where two results first differ, the inputs were still the same.
class PassChecksums {
 public:
  // `plan` must outlive it.
  explicit PassChecksums(const plan::Plan& plan);

  Index count() const { return std::ssize(on_host_); }
  bool is_backward(Index pass) const { return pass >= count() / 2; }
  Index unit_of(Index pass) const { return is_backward(pass) ? count() - 1 - pass : pass; }

  void clear();
  // After the action has run. `result` is the memory of its output, or backward of its input's gradient.
  void add_pass(const plan::action::Compute& action, const model::Pass& pass, Memory result, bool has_batch);
  // Once a backward pass has completed it. `replica` is this rank among the data-parallel ones.
  void add_gradient(model::GroupId group, std::span<const Tensor> gradients, int replica,
                    const zero::Round& round);
  // Waits for the device. The other stages' passes have zeros.
  std::span<const std::uint64_t> read();

 private:
  void add(ConstTensor values, RandomKey key) const;

  const plan::Plan& plan_;
  std::vector<std::uint64_t> on_host_;
  ops::Allocation sums_;
  Index pass_ = 0;  // the latest
};

}  // namespace lockstep::engine
