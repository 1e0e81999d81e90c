#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "comm/communicator.hpp"
#include "comm/mesh.hpp"

namespace lockstep::comm {

// This rank's communicators along the axes of a mesh.
class Axes {
 public:
  // Collective. `all` must outlive it.
  Axes(const Communicator& all, const Mesh& mesh);

  const Communicator& all() const { return all_; }
  const Communicator& tensor() const { return tensor_; }
  const Communicator& data() const { return data_; }
  const Communicator& pipeline() const { return pipeline_; }

  // Adds the values of the ranks that hold one copy of the model between them, in the order of those ranks.
  // Collective over them.
  void add_across_model(std::span<double> values, std::string_view awaited) const;

 private:
  const Communicator& all_;
  Communicator tensor_, data_, pipeline_, model_;
  mutable std::vector<double> gathered_;  // [model's ranks, values]
};

}  // namespace lockstep::comm
