#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/index.hpp"

namespace lockstep::model {

// Positions in a ParameterList.
using ParameterId = Index;
using GroupId = Index;

// Each element starts as an independent normal draw.
struct Initial {
  float mean = 0;
  float deviation = 0;
};

// All that sharding, the optimizer and checkpoints know about a trainable tensor.
struct Parameter {
  std::string name;
  std::vector<Index> shape;
  Initial initial;

  Index rows() const { return shape.size() > 1 ? shape.front() : 1; }
  Index size() const {
    Index product = 1;
    for (const Index extent : shape) product *= extent;
    return product;
  }
  // Biases and gains do not.
  bool decays() const { return shape.size() > 1; }
};

// How a group's gradient is written. One that is added up from parts stays in fp32 until it is sent, so that
// it is rounded only once, like the others.
enum class Formed { at_once, in_parts };

// A model's parameters, in groups: the tensors that are fetched together and whose gradients travel together.
class ParameterList {
 public:
  // The parameters added from now on belong to a new group.
  GroupId begin_group(Formed formed = Formed::at_once) {
    formed_.push_back(formed);
    groups_.push_back({count(), count()});
    return group_count() - 1;
  }
  ParameterId add(std::string name, std::vector<Index> shape, Initial initial) {
    parameters_.push_back({std::move(name), std::move(shape), initial});
    return groups_.back().end++;
  }

  Index count() const { return std::ssize(parameters_); }
  Index group_count() const { return std::ssize(groups_); }
  const Parameter& operator[](ParameterId id) const { return parameters_[id]; }
  Range members(GroupId group) const { return groups_[group]; }
  Formed formed(GroupId group) const { return formed_[group]; }

  Index elements() const {
    Index total = 0;
    for (const Parameter& parameter : parameters_) total += parameter.size();
    return total;
  }

 private:
  std::vector<Parameter> parameters_;
  std::vector<Range> groups_;
  std::vector<Formed> formed_;
};

}  // namespace lockstep::model
