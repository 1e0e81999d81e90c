#include "train/plan.hpp"

#include <algorithm>

#include "model/model.hpp"
#include "optim/optimizer.hpp"
#include "train/batches.hpp"

namespace lockstep::train {

Plan::Plan(const Job& job, int ranks, int rank)
    : deal{job.train.global_batch / job.train.micro_batch, ranks},
      tokens_per_micro_batch(job.train.micro_batch * job.model.sequence),
      model(model::make_model(job.model, job.train.micro_batch, job.train.precision,
                              random_key(job, "dropout"))),
      sharding(model.parameters, job.zero, job.train.precision,
               std::ssize(optim::moment_names(job.optimizer)), {rank, ranks, deal.rounds()}),
      training(schedule_training(model, sharding, job.train.recompute)),
      evaluation(schedule_evaluation(model, sharding)) {}

MemoryUse Plan::memory() const {
  return {.weights = sharding.weight_bytes(),
          .masters = sharding.master_bytes(),
          .moments = sharding.moment_bytes(),
          .gradient_sums = sharding.sum_bytes(),
          .workspace = std::max(training.memory.bytes(), evaluation.memory.bytes()),
          .batches = deal.rounds() * tokens_per_micro_batch * Batches::kBytesPerToken};
}

}  // namespace lockstep::train
