#include "train/plan.hpp"

#include <algorithm>

#include "model/model.hpp"
#include "optim/optimizer.hpp"
#include "train/batches.hpp"

namespace lockstep::train {

Plan::Plan(const Job& job, const comm::Topology& topology, int rank)
    : deal{job.train.global_batch / job.train.micro_batch, topology.ranks()},
      tokens_per_micro_batch(job.train.micro_batch * job.model.sequence),
      model(model::make_model(job.model, job.train.micro_batch, job.train.precision,
                              random_key(job, "dropout"))),
      sharding(model.parameters, job.zero, job.train.precision, optim::footprint(job.optimizer),
               {rank, topology, deal.rounds()}),
      training(schedule_training(model, sharding, job.train.recompute)),
      evaluation(schedule_evaluation(model, sharding)) {}

MemoryUse Plan::memory() const {
  return {.weights = sharding.weight_bytes(),
          .masters = sharding.master_bytes(),
          .moments = sharding.moment_bytes() + sharding.signs().bytes(sharding.place().rank),
          .gradient_sums = sharding.sum_bytes() + sharding.local_sum_bytes(),
          .workspace = std::max(training.memory.bytes(), evaluation.memory.bytes()),
          .batches = deal.rounds() * tokens_per_micro_batch * Batches::kBytesPerToken};
}

comm::MessageMemory Plan::message_memory() const {
  comm::MessageMemory shared = sharding.message_memory();
  shared.own += memory().workspace;
  return shared;
}

}  // namespace lockstep::train
