#include "comm/axes.hpp"

namespace lockstep::comm {
namespace {

// `first` is the lowest of the `count` ranks.
Communicator subset(const Communicator& all, int first, int count) {
  if (count == 1) return Communicator::self();
  return count == all.size() ? all.duplicate() : all.split(first);
}

}  // namespace

Axes::Axes(const Communicator& all, const Mesh& mesh)
    : all_(all),
      tensor_(
          subset(all, mesh.rank_at(0, mesh.replica_of(all.rank()), mesh.stage_of(all.rank())), mesh.tensor)),
      data_(subset(all, mesh.rank_at(mesh.part_of(all.rank()), 0, mesh.stage_of(all.rank())), mesh.data)),
      pipeline_(
          subset(all, mesh.rank_at(mesh.part_of(all.rank()), mesh.replica_of(all.rank()), 0), mesh.pipeline)),
      expert_(subset(data_, data_.rank() / mesh.expert * mesh.expert, mesh.expert)),
      expert_data_(subset(data_, data_.rank() % mesh.expert, mesh.expert > 1 ? mesh.data / mesh.expert : 1)),
      model_(subset(all, mesh.rank_at(0, mesh.replica_of(all.rank()), 0), mesh.tensor * mesh.pipeline)) {}

}  // namespace lockstep::comm
