#pragma once

#include <algorithm>

#include "comm/gpu/communicators.hpp"
#include "ops/attention_workspace.hpp"
#include "plan/plan.hpp"

namespace lockstep::plan {

// What a GPU's libraries take for this job, beside its plan and its process_bytes: attention's workspace, and
// an allowance for NCCL.
inline Index library_bytes(const Job& job, const Plan& plan) {
  if (plan.target != ops::Target::gpu) return 0;
  constexpr Index kCommunicatorBytes = Index{512} << 20;
  const comm::Mesh& mesh = plan.mesh;
  const zero::ShardMesh& shards = plan.sharding.mesh();
  Index communicators = comm::nccl_communicators(mesh.tensor) + comm::nccl_communicators(mesh.expert) +
                        comm::nccl_communicators(shards.size(zero::Level::group)) +
                        comm::nccl_communicators(shards.size(zero::Level::replicas));
  if (plan.sharding.moments() == zero::Placement::replicated)
    communicators += comm::nccl_communicators(mesh.data);
  if (!plan.muon.batches().empty()) {
    communicators += comm::nccl_communicators(mesh.data) + comm::nccl_communicators(mesh.tensor) +
                     (mesh.expert > 1 ? comm::nccl_communicators(mesh.data / mesh.expert) : 0);
  }
  // A stage has two for each neighbour, and the first and the last one more.
  if (mesh.pipeline > 1) communicators += std::min(mesh.pipeline + 1, 4);
  const Index nccl = communicators * kCommunicatorBytes;
  const model::Settings& model = job.model;
  if (model.sequence == 1) return nccl;  // images
  const Index kv_heads = ceil_div(model.kv_heads, mesh.tensor);
  const ops::AttentionSizes sizes{.precision = job.train.precision,
                                  .samples = job.train.micro_batch,
                                  .sequence = model.sequence,
                                  .heads = kv_heads * (model.heads / model.kv_heads),
                                  .kv_heads = kv_heads,
                                  .head_size = model.head_size};
  return nccl + ops::attention_workspace(sizes, /*backward=*/!job.only_evaluates, job.zero.reproducible);
}

// All that a rank has yet to allocate once its process has started.
inline Index job_bytes(const Job& job, const Plan& plan) {
  return plan.memory().total() + library_bytes(job, plan);
}

}  // namespace lockstep::plan
