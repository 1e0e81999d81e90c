#pragma once

#include "comm/collectives.hpp"
#include "model/arena.hpp"
#include "model/settings.hpp"
#include "model/unit.hpp"

namespace lockstep::model {

// How the tensor ranks divide some columns.
struct Partition {
  Index width;
  int ranks;
  Index grain;

  Range of(int rank) const { return share_of(width, ranks, rank, grain); }
  operator comm::Partition() const {
    return [this](int rank) { return of(rank); };
  }
};

// Products like widths that are multiples of 64, so shares are cut there unless that unbalances them.
Index grain_of_shares(Index width, int shares);

// Consecutive heads, by their numbers in the whole layer.
struct Heads {
  Range queries;
  Range kv;     // those that the queries read
  Index group;  // queries for each key/value head of the whole layer
};

constexpr std::string_view kAwaitedPeers = "the other tensor ranks";

// Each tensor rank has some of the heads, of the MLPs' width and of the vocabulary; see also ResidualStream.
// Shares differ in size where a number does not divide. Messages go through Pass::peers, and one rank
// sends none.
class TensorParallel {
 public:
  // A model that `only_decodes` is divided in another way. Every matrix is column-parallel, so no sum is cut
  // and the bits are those of one rank; and two ranks may hold the same key/value head.
  TensorParallel(const comm::ProcessGroup& ranks, bool only_decodes);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool only_decodes() const { return only_decodes_; }
  // The first rank adds what a sum must have only once: a bias, or the positions.
  bool is_first() const { return rank_ == 0; }

  Partition partition(Index width) const;
  Range share(Index width) const { return partition(width).of(rank_); }
  // Of the queries' columns.
  Partition partition_heads(const Settings& settings) const;
  Heads heads(const Settings& settings) const;

  // For all_reduce, on up to this many.
  Index scratch_bytes(Index elements, Precision precision) const;
  // Replaces each rank's term, which has the same stride on all, with the sum of them all.
  void all_reduce(const Pass& pass, Tensor term, Memory scratch) const;
  // Fills `whole` with every rank's columns. This rank's are `mine`, which may lie in their place already.
  // All rows travel together through `packed`, which is as large as `whole`, or one by one if it is empty.
  void gather_columns(const Pass& pass, const comm::Partition& shares, ConstTensor mine, Tensor whole,
                      Memory packed) const;
  // Each rank has filled its row of a dense [ranks, any], and gets the others.
  void gather_rows(const Pass& pass, Tensor matrix) const;

 private:
  int rank_;
  int size_;
  bool only_decodes_;
  comm::Topology topology_;
};

}  // namespace lockstep::model
