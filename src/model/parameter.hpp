#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/index.hpp"
#include "core/quantisation.hpp"
#include "core/selection.hpp"
#include "ops/operands.hpp"

namespace lockstep::model {

// Positions in a ParameterList.
using ParameterId = Index;
using GroupId = Index;

// Each element starts as an independent normal draw.
struct Initial {
  float mean = 0;
  float deviation = 0;
};

// As PyTorch's parameter groups: optim::settings_of gives each its rule and settings.
// A router's balancing bias learns from no loss: in the place of its gradient is the experts' excess load.
enum class OptimizerGroup { matrices, vectors, orthogonalised, balance };
constexpr int kOptimizerGroups = 4;

// Where a tensor's learning rate and weight decay are not its group's.
struct OwnRates {
  double lr_factor = 1;
  std::optional<double> weight_decay;
};

// The axis of the mesh along which ranks hold different parts of a tensor. With none, they hold copies.
enum class Axis { none, tensor };

// All that sharding, the optimizer and checkpoints know about a tensor.
struct Parameter {
  std::string name;
  std::vector<Index> shape;  // of the whole tensor, whatever the mesh
  Initial initial;
  Selection held;  // this rank's part, where the first extent counts the rows
  Axis axis = Axis::none;
  OptimizerGroup optimizer_group = shape.size() > 1 ? OptimizerGroup::matrices : OptimizerGroup::vectors;
  bool trained = true;   // a frozen one has only weights, and its entry in Pass::gradients is empty
  bool is_copy = false;  // of what another part of the model holds, which alone counts in norms and files
  // The type in which a run saves it. A frozen tensor keeps the one that it came in.
  Precision stored = Precision::fp32;
  // The coarsest quantised type that its layer can work with, if any, and the one that memory holds it in.
  std::optional<Precision> coarsest;
  std::optional<Precision> quantised;
  // The elements that share a grid and a sum of squares: a power of two, such that tensor ranks cut no block.
  Index block = ops::kBlock;
  // For a block's linear maps, which Muon takes one by one: the heights of those that are stacked in it.
  std::vector<Index> matrices;
  OwnRates rates;
  struct Expert {
    Index number;
    ParameterId first;  // the same tensor of the layer's first expert that has one
    double share;       // of the tokens, on average
  };
  std::optional<Expert> expert;  // whose tensor it is

  Index whole_size() const {
    Index product = 1;
    for (const Index extent : shape) product *= extent;
    return product;
  }

  // Of the held part, as kernels see it: a vector is one row.
  Index size() const { return held.is_whole() ? whole_size() : held.rows() * held.cols(); }
  Index rows() const {
    if (shape.size() == 1) return 1;
    return held.is_whole() ? shape.front() : held.rows();
  }
  Index cols() const { return size() == 0 ? 0 : size() / rows(); }
};

// The type of a parameter when `weights` are asked for, or nothing if it is not quantised.
inline std::optional<Precision> quantised_as(const Parameter& parameter, std::optional<Precision> weights) {
  if (!weights || !parameter.coarsest || parameter.shape.back() % kQuantisedBlock != 0) return std::nullopt;
  return std::min(*weights, *parameter.coarsest);
}

// In which a group's gradient is written. A table's is added up from parts, and so stays in fp32.
enum class GradientType { as_weights, fp32 };

// A model's parameters, in groups: the tensors that are fetched together and whose gradients travel together.
class ParameterList {
 public:
  // The parameters added from now on belong to a new group.
  GroupId begin_group(GradientType type = GradientType::as_weights) {
    groups_.push_back({{count(), count()}, type});
    return group_count() - 1;
  }
  // One of which each expert-parallel rank holds other members.
  void begin_expert_parallel_group() { groups_[begin_group()].is_expert_parallel = true; }
  ParameterId add(Parameter parameter) {
    if (parameter.axis == Axis::none && !parameter.held.is_whole())
      throw std::logic_error(parameter.name + " is cut, but names no axis");
    parameters_.push_back(std::move(parameter));
    return groups_.back().members.end++;
  }
  ParameterId add(std::string name, std::vector<Index> shape, Initial initial) {
    return add({std::move(name), std::move(shape), initial});
  }
  // A family may freeze or regroup what its layers have added, in the same way on every rank.
  Parameter& operator[](ParameterId id) { return parameters_[id]; }

  // For every rank along `axis` but the first, which has the originals of all that the axis does not cut.
  void mark_copies(Axis axis) {
    for (Parameter& parameter : parameters_) parameter.is_copy = parameter.axis != axis;
  }

  // For a group whose gradient both ends of a pipeline form a part of.
  void mark_joined(GroupId group) { groups_[group].is_joined = true; }
  // For a tensor size that does not keep the bits: each rank has blocks of its own.
  void mark_blocks_cut() { are_blocks_cut_ = true; }

  bool is_joined(GroupId group) const { return groups_[group].is_joined; }
  bool are_blocks_cut() const { return are_blocks_cut_; }
  Index count() const { return std::ssize(parameters_); }
  Index group_count() const { return std::ssize(groups_); }
  const Parameter& operator[](ParameterId id) const { return parameters_[id]; }
  auto begin() const { return parameters_.begin(); }
  auto end() const { return parameters_.end(); }
  Range members(GroupId group) const { return groups_[group].members; }
  GradientType gradient_type(GroupId group) const { return groups_[group].gradient_type; }
  bool is_expert_parallel(GroupId group) const { return groups_[group].is_expert_parallel; }
  // Whether it has a member that is not frozen.
  bool trains(GroupId group) const {
    return std::any_of(begin() + members(group).begin, begin() + members(group).end,
                       [](const Parameter& parameter) { return parameter.trained; });
  }

  // Of the whole model.
  Index elements() const {
    Index total = 0;
    for (const Parameter& parameter : parameters_) total += parameter.whole_size();
    return total;
  }
  Index trained_elements() const {
    Index total = 0;
    for (const Parameter& parameter : parameters_) total += parameter.trained ? parameter.whole_size() : 0;
    return total;
  }

 private:
  struct Group {
    Range members;
    GradientType gradient_type;
    bool is_expert_parallel = false;
    bool is_joined = false;
  };

  std::vector<Parameter> parameters_;
  std::vector<Group> groups_;
  bool are_blocks_cut_ = false;
};

}  // namespace lockstep::model
