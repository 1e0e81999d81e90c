#pragma once

#include "comm/topology.hpp"

namespace lockstep::comm {

// The ranks that differ in only one coordinate of a mesh.
struct ProcessGroup {
  int rank;  // among them
  Topology topology;

  int ranks() const { return topology.ranks(); }
};

// A job's ranks as a grid: rank = (stage * data + replica) * tensor + part. The parts of a layer talk the
// most, so they are neighbours on a node; stages talk the least, and are furthest apart.
struct Mesh {
  int tensor = 1;
  int data = 1;
  int pipeline = 1;

  int ranks() const { return tensor * data * pipeline; }
  bool splits_model() const { return tensor * pipeline > 1; }

  int part_of(int rank) const { return rank % tensor; }
  int replica_of(int rank) const { return rank / tensor % data; }
  int stage_of(int rank) const { return rank / (tensor * data); }
  int rank_at(int part, int replica, int stage) const { return (stage * data + replica) * tensor + part; }

  // Through `rank`, where `all` says which of the job's ranks share memory.
  ProcessGroup tensor_group(const Topology& all, int rank) const;
  ProcessGroup data_group(const Topology& all, int rank) const;
  // It and its counterpart in another stage.
  ProcessGroup stage_pair(const Topology& all, int rank, int other_stage) const;
};

}  // namespace lockstep::comm
