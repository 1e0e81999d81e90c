#include "model/layers/partial_gradients.hpp"

namespace lockstep::model {

PartialGradients::PartialGradients(const Builder& builder, const std::vector<GroupId>& groups)
    : parallel_(builder.parallel) {
  if (parallel_.size() == 1 || parallel_.only_decodes()) return;
  const ParameterList& parameters = builder.model.parameters;
  for (const GroupId group : groups) {
    for (ParameterId id = parameters.members(group).begin; id < parameters.members(group).end; ++id) {
      if (!parameters[id].has_partial_gradient) continue;
      ids_.push_back(id);
      elements_ += parameters[id].size();
    }
  }
}

Index PartialGradients::scratch_bytes() const {
  return measure({}, [&](Arena& counter) { counter.floats(elements_); }) +
         parallel_.scratch_bytes(elements_, Precision::fp32);
}

void PartialGradients::all_reduce(const Pass& pass) const {
  Arena arena({}, pass.scratch);
  const Vector<float> room = arena.floats(elements_);
  // Calls visit(a gradient, its place in the message) unless it is frozen, and returns the message.
  const auto for_each_gradient = [&](const auto& visit) {
    Index used = 0;
    for (const ParameterId id : ids_) {
      const Tensor gradient = pass.gradients[id];
      if (gradient.empty()) continue;
      visit(gradient, dense_tensor(row_of(room.slice({used, room.size})).data, Precision::fp32, gradient.rows,
                                   gradient.cols));
      used += gradient.rows * gradient.cols;
    }
    return row_of(room.slice({0, used}));
  };
  const Tensor message =
      for_each_gradient([&](Tensor gradient, Tensor place) { pass.kernels.convert(gradient, place); });
  if (message.cols == 0) return;
  parallel_.all_reduce(pass, message, arena.bytes(parallel_.scratch_bytes(elements_, Precision::fp32)));
  for_each_gradient([&](Tensor gradient, Tensor place) { pass.kernels.convert(place, gradient); });
}

}  // namespace lockstep::model
