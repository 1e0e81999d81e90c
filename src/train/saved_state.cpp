#include "train/saved_state.hpp"

#include <fmt/core.h>

#include <utility>

namespace lockstep::train {
namespace {

// `values` are the elements `owned` of a tensor of this shape.
store::ShardedTensor in_memory(std::string path, std::vector<Index> shape, Range owned,
                               Vector<float> values) {
  const auto window = [values, owned](Index first, Index count) {
    return values.slice({first - owned.begin, first - owned.begin + count});
  };
  return {
      .path = std::move(path),
      .shape = std::move(shape),
      .owned = owned,
      .read = [=](Index first,
                  std::span<float> to) { ops::copy_to_host(window(first, std::ssize(to)), to.data()); },
      .write =
          [=](Index first, std::span<const float> from) {
            ops::copy_to_device(from.data(), window(first, std::ssize(from)));
          },
  };
}

void add_errors(store::ShardedState& tensors, const model::Parameter& parameter, const zero::Errors& errors,
                const zero::Place& place) {
  std::vector<Index> by_rank = parameter.shape;
  by_rank.insert(by_rank.begin(), place.ranks());
  const Range mine{place.rank * parameter.size(), (place.rank + 1) * parameter.size()};
  for (store::ShardedTensor tensor :
       {in_memory("optimizer/worker_error/" + parameter.name, by_rank, mine, errors.worker),
        in_memory("optimizer/server_error/" + parameter.name, parameter.shape, errors.served,
                  errors.server)}) {
    tensor.is_error = true;
    tensors.push_back(std::move(tensor));
  }
}

}  // namespace

store::ShardedState saved_state(const zero::Sharding& sharding, const optim::Settings& optimizer,
                                const zero::State& state) {
  const model::ParameterList& parameters = sharding.layout().parameters();
  store::ShardedState tensors;
  for (const zero::OwnedPart& part : state.owned_parts()) {
    const model::Parameter& parameter = parameters[part.parameter];
    const auto add = [&](const std::string& folder, Vector<float> values) {
      tensors.push_back(in_memory(folder + "/" + parameter.name, parameter.shape, part.elements, values));
      tensors.back().held = parameter.held;
      tensors.back().is_copy = parameter.is_copy;
    };
    add("weights", part.weights);
    for (std::size_t moment = 0; moment < part.moments.size(); ++moment) {
      add(fmt::format("optimizer/{}", optim::moment_names(optimizer)[moment]), part.moments[moment]);
    }
  }
  const std::vector<zero::Errors> errors = state.errors();
  for (model::ParameterId id = 0; id < std::ssize(errors); ++id)
    add_errors(tensors, parameters[id], errors[id], sharding.place());
  return tensors;
}

}  // namespace lockstep::train
