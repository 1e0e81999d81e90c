#pragma once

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
  // The data-parallel ranks that have one copy of the experts between them, and, if that is several, those
  // that have the same.
  const Communicator& expert() const { return expert_; }
  const Communicator& expert_data() const { return expert_data_; }
  // The ranks that hold one copy of the model between them.
  const Communicator& model() const { return model_; }

 private:
  const Communicator& all_;
  Communicator tensor_, data_, pipeline_, expert_, expert_data_, model_;
};

}  // namespace lockstep::comm
