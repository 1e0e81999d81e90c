#include "train/saved_state.hpp"

#include <fmt/core.h>

#include <utility>

namespace lockstep::train {
namespace {

// `values` are the elements `owned` of a tensor of this shape.
store::ShardedTensor sharded_tensor(std::string path, std::vector<Index> shape, Range owned,
                                    const zero::Stored& values) {
  return {
      .path = std::move(path),
      .shape = std::move(shape),
      .owned = owned,
      .read = [=](Index first, std::span<float> to) { values.read(first - owned.begin, to); },
      .write = [=](Index first, std::span<const float> from) { values.write(first - owned.begin, from); },
  };
}

zero::Stored stored(Vector<float> on_device) { return {zero::on_device(comm::bytes_of(row_of(on_device)))}; }

void add_errors(store::ShardedState& tensors, const model::Parameter& parameter, const zero::Errors& errors,
                const zero::DataParallel& place) {
  std::vector<Index> by_rank = parameter.shape;
  by_rank.insert(by_rank.begin(), place.ranks());
  const Range mine{place.rank * parameter.size(), (place.rank + 1) * parameter.size()};
  for (store::ShardedTensor tensor :
       {sharded_tensor("optimizer/worker_error/" + parameter.name, by_rank, mine, stored(errors.worker)),
        sharded_tensor("optimizer/server_error/" + parameter.name, parameter.shape, errors.served,
                       stored(errors.server))}) {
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
    const auto add = [&](const std::string& folder, const zero::Stored& values) {
      tensors.push_back(
          sharded_tensor(folder + "/" + parameter.name, parameter.shape, part.elements, values));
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
