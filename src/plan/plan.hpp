#pragma once

#include "comm/mesh.hpp"
#include "model/unit.hpp"
#include "plan/job.hpp"
#include "plan/schedule.hpp"
#include "plan/stage.hpp"
#include "zero/muon_plan.hpp"
#include "zero/reducer.hpp"

namespace lockstep::plan {

// How a step's micro-batches are dealt to the data-parallel ranks.
struct BatchPlan {
  Index micro_batches;
  int ranks;

  Index rounds() const { return ceil_div(micro_batches, ranks); }
  zero::Round round(Index number) const {
    return {number, static_cast<int>(piece_of(micro_batches, ranks, number).size()), number + 1 == rounds()};
  }
  Index micro_batch_of(Index round, Index rank) const { return round * ranks + rank; }
};

// One rank's, in bytes. All but the last two are in the device's memory, which on a CPU is the node's.
struct MemoryUse {
  Index weights;
  Index masters;        // 0 in fp32, where they are the weights
  Index moments;        // with the reducer's own state
  Index gradient_sums;  // 0 if they are in the workspace
  Index workspace;      // activations, and weights and gradients on their way
  Index batches;
  Index offload_buffers;
  zero::TierBytes host;  // of a GPU
  zero::TierBytes disk;

  Index total() const {
    return weights + masters + moments + gradient_sums + workspace + batches + offload_buffers;
  }
};

// All that goes in and comes out, on the host and on the device.
Index bytes_per_sample(const model::Objective& objective, const model::Settings& model);

// What the routers record of one micro-batch.
Index load_bytes(const model::Settings& model);

// Throws if the job's tensor, pipeline and expert sizes do not divide `ranks`.
comm::Mesh mesh_of(const Job& job, int ranks);

// All that one rank will compute and hold. Making it needs neither the other ranks nor the memory.
struct Plan {
  Plan(const Job& job, const comm::Topology& all_ranks, int rank, ops::Target on);
  // For ranks that share no memory, which is right wherever they run.
  Plan(const Job& job, int ranks, int rank, ops::Target on = ops::Target::cpu)
      : Plan(job, comm::Topology(ranks, 1), rank, on) {}
  Plan(const Plan&) = delete;  // its members refer to each other

  // Of the job: those that sit the last round out.
  int idle_ranks() const {
    return (mesh.data - batch_plan.round(batch_plan.rounds() - 1).active_ranks) * mesh.tensor * mesh.pipeline;
  }
  MemoryUse memory() const;
  // The part of it that other ranks read.
  comm::MessageMemory message_memory() const;
  // On disk: of each checkpoint, and of the frozen tensors, which are saved once.
  Index checkpoint_bytes() const;
  Index base_bytes() const;

  ops::Target target;
  model::Objective objective;
  comm::Topology topology;  // of all the job's ranks
  comm::Mesh mesh;
  comm::ProcessGroup tensor;
  BatchPlan batch_plan;
  Index tokens_per_micro_batch;
  Index batch_bytes;
  model::Model model;
  Stage stage;
  zero::Sharding sharding;
  std::unique_ptr<zero::ReducerPlan> reducer;
  zero::MuonPlan muon;
  Schedule training;
  Schedule evaluation;
};

// The key of all that is random for one purpose: "weights", "dropout", "training order", "validation order",
// "augmentation".
inline RandomKey random_key(const Job& job, std::string_view purpose) {
  return RandomKey(job.train.seed).at(purpose);
}

}  // namespace lockstep::plan
