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

  // The first rank's is among the larger.
  Range of(int rank) const;
  operator comm::Partition() const {
    return [this](int rank) { return of(rank); };
  }
};

// A rank's share of some of a matrix's rows or columns.
struct Share {
  Range held;
  Index grain = ops::kUncut;
  Index alignment = ops::kBlock;  // a power of two that divides the width of every rank's every part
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
//
// What the ranks add up between them is summed in parts (ops::SumParts), also by one rank. All sizes that
// divide the model's number of parts therefore give the same bits. With any other, each rank has one part.
class TensorParallel {
 public:
  // A model that `only_decodes` is divided in another way. Every matrix is column-parallel, so no sum is cut
  // and the bits are those of one rank; and two ranks may hold the same key/value head.
  TensorParallel(const comm::ProcessGroup& ranks, bool only_decodes, int model_parts = 1);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool only_decodes() const { return only_decodes_; }
  // The first rank adds what a sum must have only once: a bias, or the positions.
  bool is_first() const { return rank_ == 0; }

  bool keeps_bits() const { return keeps_bits_; }
  // Whether a rank must heed the parts, which it need not where it has all or the bits change anyway.
  bool cuts_sums() const { return keeps_bits_ && parts_ > 1; }
  int parts() const { return parts_; }
  int own_parts() const { return parts_ / size_; }
  // Of what a rank contributes to a sum. One rank would not round it.
  Precision term_precision(Precision of_run) const {
    return keeps_bits_ && size_ > 1 ? Precision::fp32 : of_run;
  }

  Partition partition(Index width) const;
  // Of columns that follow `before` others.
  Share share(const Partition& columns, Index before = 0) const;
  // Of the queries' columns.
  Partition partition_heads(const Settings& settings) const;
  Heads heads(const Settings& settings) const;

  // For all_reduce, on up to this many.
  Index scratch_bytes(Index elements, Precision precision) const;
  // Replaces each rank's term, which has the same stride on all, with the sum of them all.
  void all_reduce(const Pass& pass, Tensor term, Memory scratch) const;
  // For add_up, on up to [rows, cols].
  struct Terms {
    Tensor own;
    Memory scratch;
  };
  Terms terms(Arena& arena, Index rows, Index cols) const;
  // fill(a tensor as wide as `sum`) forms this rank's term of those `rows`.
  template <class Fill>
  void add_up(const Pass& pass, Tensor sum, Range rows, const Terms& room, const Fill& fill) const {
    if (size_ == 1) return fill(sum);
    const Tensor term = room.own.slice_cols({0, sum.cols});
    fill(term);
    if (rows.empty()) return;
    all_reduce(pass, term.slice_rows(rows), room.scratch);
    pass.kernels.convert(term.slice_rows(rows), sum.slice_rows(rows));
  }

  // Fills `whole` with every rank's columns. This rank's are `mine`, which may lie in their place already.
  // All rows travel together through `packed`, which is as large as `whole`, or one by one if it is empty.
  void gather_columns(const Pass& pass, const comm::Partition& shares, ConstTensor mine, Tensor whole,
                      Memory packed) const;
  // Each rank has filled its share of the rows of a dense matrix, and gets the others.
  void gather_rows(const Pass& pass, Tensor matrix) const;

 private:
  int rank_;
  int size_;
  bool only_decodes_;
  bool keeps_bits_;
  int parts_;
  comm::Topology topology_;
};

}  // namespace lockstep::model
