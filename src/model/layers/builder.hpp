#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "model/layers/tensor_parallel.hpp"
#include "ops/gpu.hpp"

namespace lockstep::model {

struct Objective;

// What a model is made for, beside its settings.
struct Layout {
  Index micro_batch = 1;
  Precision precision = Precision::fp32;
  RandomKey dropout_key;
  comm::ProcessGroup tensor_ranks{0, comm::Topology(1, 1)};
  bool only_decodes = false;
  ops::Target target = ops::Target::cpu;
  const Objective* objective = nullptr;  // in place of the family's; it must outlive the model
  int expert_rank = 0, expert_ranks = 1;
};

// The ranks among which a layer's experts are divided. Each has a micro-batch of `samples`, in their order.
struct ExpertParallel {
  int rank, ranks;
  Index experts, samples;

  Range held() const { return share_of(experts, ranks, rank); }
};

// What a layer is made from. A copy with other settings makes layers of other sizes for the same model.
struct Builder {
  Model& model;
  Settings settings;
  const Layout& layout;
  BatchShape batch;
  TensorParallel parallel;
  bool is_in_block = false;  // where linear layers may get adapters

  template <class Made, class... Arguments>
  void add(Arguments&&... arguments) {
    model.units.push_back(std::make_unique<Made>(*this, std::forward<Arguments>(arguments)...));
  }
  // For a layer that gives each tensor rank some of `count` things.
  void limit_tensor_ranks(std::string_view key, Index count) const {
    if (count < model.tensor_limit.most) model.tensor_limit = {key, count};
  }
};

}  // namespace lockstep::model
