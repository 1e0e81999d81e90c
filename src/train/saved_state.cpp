#include "train/saved_state.hpp"

#include <fmt/core.h>

namespace lockstep::train {

store::ShardedState saved_state(const model::ParameterList& parameters, const optim::Settings& optimizer,
                                const zero::State& state) {
  store::ShardedState tensors;
  for (const zero::OwnedPart& part : state.owned_parts()) {
    const model::Parameter& parameter = parameters[part.parameter];
    const auto add = [&](const std::string& folder, Vector<float> values) {
      const auto window = [values, owned = part.elements](Index first, Index count) {
        return values.slice({first - owned.begin, first - owned.begin + count});
      };
      tensors.push_back({
          .path = folder + "/" + parameter.name,
          .shape = parameter.shape,
          .owned = part.elements,
          .read = [=](Index first,
                      std::span<float> to) { ops::copy_to_host(window(first, std::ssize(to)), to.data()); },
          .write =
              [=](Index first, std::span<const float> from) {
                ops::copy_to_device(from.data(), window(first, std::ssize(from)));
              },
      });
    };
    add("weights", part.weights);
    for (std::size_t moment = 0; moment < part.moments.size(); ++moment) {
      add(fmt::format("optimizer/{}", optim::moment_names(optimizer)[moment]), part.moments[moment]);
    }
  }
  return tensors;
}

}  // namespace lockstep::train
