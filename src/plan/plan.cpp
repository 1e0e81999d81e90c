#include "plan/plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/divisors.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "model/family.hpp"
#include "model/freezing.hpp"
#include "ops/routing.hpp"
#include "optim/optimizer.hpp"
#include "plan/shard_ranks.hpp"

namespace lockstep::plan {
namespace {

model::Objective objective_of(const Job& job) {
  if (job.train.objective == ObjectiveKind::dpo)
    return model::objectives::dpo(static_cast<float>(job.dpo.beta));
  model::Objective objective = *job.model.family->objective;
  objective.z_loss = static_cast<float>(job.train.z_loss);
  return objective;
}

model::Model model_of(const Job& job, const comm::ProcessGroup& tensor, int expert_rank, ops::Target target,
                      const model::Objective& objective) {
  model::Model model = model::make_model(
      job.model,
      {job.train.micro_batch, job.train.precision, random_key(job, "dropout"), tensor,
       /*only_decodes=*/false, target, &objective, expert_rank, static_cast<int>(job.parallel.expert)});
  for (Index id = 0; id < model.parameters.count(); ++id) {
    model::Parameter& parameter = model.parameters[id];
    if (job.only_evaluates) parameter.trained = false;
    if (parameter.trained) continue;
    const auto source = job.stored_types.find(parameter.name);
    parameter.stored = source == job.stored_types.end() ? job.train.precision : source->second;
  }
  model::quantise_frozen(model.parameters, job.model.frozen_weights);
  if (!job.only_evaluates) optim::assign_groups(job.optimizer.type, job.rates, model.parameters);
  return model;
}

zero::Settings zero_settings(const Job& job) {
  zero::Settings settings = job.zero;
  if (job.parallel.expert > 1) settings.shard_ranks = job.parallel.expert;
  return settings;
}

}  // namespace

Index bytes_per_sample(const model::Objective& objective, const model::Settings& model) {
  const model::Objective::FieldSizes fields = objective.fields(model);
  const Index words =
      std::accumulate(fields.begin(), fields.end(), std::ssize(objective.metrics) * model.sequence);
  return 2 * words * Index{sizeof(float)};
}

Index load_bytes(const model::Settings& model) {
  return model.experts.count > 0 ? model.layers * ops::Load{model.experts.count}.size() * Index{sizeof(float)}
                                 : 0;
}

comm::Mesh mesh_of(const Job& job, int ranks) {
  const auto [tensor, pipeline, expert] = job.parallel;
  if (ranks % (tensor * pipeline) != 0) {
    const bool blames_tensor = ranks % tensor != 0;
    throw SettingError(
        blames_tensor ? "parallel.tensor" : "parallel.pipeline",
        fmt::format(
            "needs, with {} = {}, a multiple of {} ranks, and the job has {}; change one of the three",
            blames_tensor ? "parallel.pipeline" : "parallel.tensor", blames_tensor ? pipeline : tensor,
            tensor * pipeline, ranks));
  }
  const Index data = ranks / (tensor * pipeline);
  if (data % expert != 0) {
    throw SettingError(
        "parallel.expert",
        fmt::format("does not divide the {}; start a multiple of {} ranks, or use one of {}",
                    counted(data, "data-parallel rank"), tensor * pipeline * job.parallel.expert,
                    fmt::join(divisors_up_to(data, job.model.experts.count), ", ")));
  }
  return {static_cast<int>(tensor), static_cast<int>(data), static_cast<int>(pipeline),
          static_cast<int>(expert)};
}

Plan::Plan(const Job& job, const comm::Topology& all_ranks, int rank, ops::Target on)
    : target(on),
      objective(objective_of(job)),
      topology(all_ranks),
      mesh(mesh_of(job, topology.ranks())),
      tensor(mesh.tensor_group(topology, rank)),
      batch_plan{job.train.global_batch / job.train.micro_batch, mesh.data},
      tokens_per_micro_batch(job.train.micro_batch * job.model.sequence),
      batch_bytes(batch_plan.rounds() * (job.train.micro_batch * bytes_per_sample(objective, job.model) +
                                         2 * load_bytes(job.model))),
      model(model_of(job, tensor, mesh.expert_rank_of(rank), target, objective)),
      stage(take_stage(model, job.train.recompute, mesh, rank)),
      sharding(model.parameters, zero_settings(job), job.train.precision, optim::footprint(job.optimizer),
               {checked_replicas(job, topology, rank), batch_plan.rounds(), mesh.expert}, target),
      reducer(zero::reducer_for(job.optimizer).plan(sharding)),
      muon(sharding, job.optimizer.muon, mesh.tensor, target),
      training(job.only_evaluates ? Schedule{} : schedule_training(*this, job.train.recompute)),
      evaluation(schedule_evaluation(*this)) {}

MemoryUse Plan::memory() const {
  const zero::TierBytes kept = sharding.bytes_in(zero::Tier::device);
  const zero::ReducerMemory reducing = reducer->memory();
  return {.weights = kept.weights,
          .masters = kept.masters,
          .moments = kept.moments + reducing.state,
          .gradient_sums = reducing.sums,
          .workspace = std::max(training.memory.bytes(), evaluation.memory.bytes()),
          .batches = batch_bytes,
          .offload_buffers = kept.buffers,
          .host = sharding.bytes_in(zero::Tier::host),
          .disk = sharding.bytes_in(zero::Tier::disk)};
}

comm::MessageMemory Plan::message_memory() const {
  comm::MessageMemory shared = sharding.message_memory();
  shared.own += reducer->memory().shared + memory().workspace;
  shared.part =
      Index{stage.number * mesh.tensor + tensor.rank} * mesh.data + sharding.mesh().neighbours().begin;
  return shared;
}

Index Plan::checkpoint_bytes() const {
  Index floats = 0;
  for (Index id = 0; id < model.parameters.count(); ++id) {
    const Index moments = sharding.layout().is_orthogonalised(id) ? 1 : sharding.moment_count();
    floats += model.parameters[id].trained ? model.parameters[id].whole_size() * (1 + moments) : 0;
  }
  return floats * zero::kFloatBytes + reducer->memory().checkpoint;
}

Index Plan::base_bytes() const {
  Index bytes = 0;
  for (const model::Parameter& parameter : model.parameters)
    bytes += parameter.trained ? 0 : parameter.whole_size() * bytes_per_element(parameter.stored);
  return bytes;
}

}  // namespace lockstep::plan
