#pragma once

#include <memory>
#include <optional>

#include "app/generate_options.hpp"
#include "comm/transport.hpp"
#include "core/stopwatch.hpp"
#include "infer/plan.hpp"
#include "infer/weights.hpp"
#include "plan/machine.hpp"

namespace lockstep::app {

// What all ranks of `lockstep generate` know before they load the weights.
struct GenerateJob {
  const comm::Communicator& ranks;
  const Log& log;
  const GenerateOptions& options;
  const interchange::SavedModel& model;
  Precision precision;
  const plan::Machine& machine;
  Stopwatch loading;
};

// Collective. Into how many teams the ranks divide for so many prompts: as many as can each hold the model.
Index count_teams(const GenerateJob& job, const infer::Capacity& wanted, Index prompts);

// A copy of the model, of whose every layer each rank of a team has a part.
class Replica {
 public:
  // Collective over the job's ranks. Its capacity is what all of them have the memory for: fewer slots than
  // are wanted, or for a chat fewer positions.
  Replica(const GenerateJob& job, Index teams, const infer::Capacity& wanted);

  const comm::Communicator& team() const { return ranks_; }
  const infer::Capacity& capacity() const { return plan_.capacity; }
  // One at a time.
  std::unique_ptr<infer::Decoder> make_decoder(Index positions) const;

 private:
  const ops::Kernels& kernels_;
  comm::Communicator ranks_;
  comm::Topology topology_;
  infer::Plan plan_;
  comm::Transport transport_;
  infer::Team team_;
  std::optional<infer::Weights> weights_;
};

}  // namespace lockstep::app
