#include "plan/shard_ranks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/divisors.hpp"
#include "core/error.hpp"
#include "plan/fit.hpp"

namespace lockstep::plan {
namespace {

// The two ends of a pipeline add their shards of a tied table, so they must cut it alike. A node then ends
// wherever one does for either.
comm::ProcessGroup replicas_of(const Job& job, const comm::Mesh& mesh, const comm::Topology& topology,
                               int rank) {
  if (mesh.pipeline == 1 || !job.model.tied) return mesh.data_group(topology, rank);
  std::vector<int> nodes(mesh.data);
  for (int replica = 0; replica < mesh.data; ++replica) {
    for (const int stage : {0, mesh.stage_of(rank), mesh.pipeline - 1})
      nodes[replica] += topology.node_of(mesh.rank_at(mesh.part_of(rank), replica, stage));
  }
  return {mesh.replica_of(rank), comm::Topology(nodes)};
}

// Each expert-parallel rank must own a shard, so the nodes are cut to one size, which divides their number.
comm::Topology even_nodes(const comm::Topology& nodes, Index expert_ranks) {
  Index common = expert_ranks;
  for (int node = 0; node < nodes.nodes(); ++node) common = std::gcd(common, nodes.members(node).size());
  return {nodes.ranks(), static_cast<int>(common)};
}

}  // namespace

// Nodes may fall differently for each part of the model, and all ranks must come to one answer.
bool allows_shard_ranks(const Job& job, const comm::Topology& topology, Index shard_ranks) {
  const comm::Mesh mesh = mesh_of(job, topology.ranks());
  if (shard_ranks >= mesh.data || mesh.data % shard_ranks == 0) return true;
  for (int part = 0; part < mesh.tensor * mesh.pipeline; ++part) {
    const int rank = mesh.rank_at(part % mesh.tensor, 0, part / mesh.tensor);
    if (!zero::ShardMesh::of(replicas_of(job, mesh, topology, rank), shard_ranks)) return false;
  }
  return true;
}

// Every shard group moves a whole copy of what is offloaded in each round, so then one group is best.
std::vector<Index> shard_rank_choices(const Job& job, const comm::Topology& hosts, ops::Target target) {
  const comm::Mesh mesh = mesh_of(job, hosts.ranks());
  if (mesh.expert > 1) return {mesh.expert};
  if (job.zero.stage == 3 && zero::tier_on(target, job.zero.offload.weights) != zero::Tier::device)
    return {mesh.data};
  const comm::Topology nodes = mesh.data_group(hosts, 0).topology;
  Index largest = 1;
  for (int node = 0; node < nodes.nodes(); ++node) largest = std::max(largest, nodes.members(node).size());
  const comm::Topology topology = may_share_memory(job, target) ? hosts : comm::Topology(hosts.ranks(), 1);
  std::vector<Index> choices;
  for (const Index count : divisors_up_to(nodes.nodes(), nodes.nodes())) {
    if (count * largest < mesh.data && allows_shard_ranks(job, topology, count * largest))
      choices.push_back(count * largest);
  }
  choices.push_back(mesh.data);
  return choices;
}

Index first_fitting(std::span<const Index> choices, const std::function<bool(Index, double)>& fits) {
  if (choices.size() == 1 || fits(choices.front(), kWithRoom)) return choices.front();
  for (const double factor : {kWithRoom, 1.0}) {
    // The last takes the least memory.
    if (fits(choices.back(), factor))
      return *std::find_if(choices.begin(), choices.end() - 1,
                           [&](Index each) { return fits(each, factor); });
  }
  return choices.back();
}

comm::ProcessGroup checked_replicas(const Job& job, const comm::Topology& topology, int rank) {
  const comm::Mesh mesh = mesh_of(job, topology.ranks());
  if (job.zero.shard_ranks && !allows_shard_ranks(job, topology, *job.zero.shard_ranks)) {
    throw SettingError(
        "zero.shard_ranks",
        fmt::format("does not divide the {} data-parallel ranks; use one of {}, or leave it unset", mesh.data,
                    fmt::join(divisors_up_to(mesh.data, mesh.data), ", ")));
  }
  comm::ProcessGroup replicas = replicas_of(job, mesh, topology, rank);
  if (mesh.expert > 1) replicas.topology = even_nodes(replicas.topology, mesh.expert);
  return replicas;
}

}  // namespace lockstep::plan
