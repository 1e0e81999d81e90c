#pragma once

#include <vector>

#include "model/layers/units.hpp"

namespace lockstep::model {

// The final norm, the logits and the objective. Only tokens whose targets count get logits. A chunk of them
// goes from logits to gradients before the next, so that the logits of all never exist together.
class Head final : public Unit {
 public:
  Head(const Builder& builder, Table tokens);

  std::vector<GroupId> groups() const override { return {table_.group, group_}; }
  Footprint footprint() const override;
  double flops_per_token() const override { return 6.0 * table_.partition.width * stream_.width(); }
  void forward(const Pass& pass) const override;
  void backward(const Pass& pass) const override;

 private:
  struct Scratch {
    Tensor x, d_x;                  // [tokens, hidden]: what the table multiplies, and its gradient
    Tensor d_term;                  // this rank's term of d_x, which is d_x unless it has another type
    Tensor logits;                  // [chunk, this rank's vocabulary]
    Vector<float> losses, weights;  // [tokens], if the objective weighs its targets
    Vector<float> of_norm;
    Memory of_objective;
    ResidualStream::Buffers stream;
  };

  // The rows of x that have targets, in chunks.
  struct Chunks {
    Index rows, length;

    Index count() const { return ceil_div(rows, length); }
    Range operator[](Index number) const { return piece_of(rows, length, number); }
  };

  bool weighs(const Pass& pass) const { return objective_.weigh && !pass.batch.by_target; }
  Scratch scratch(Arena& arena) const;
  void project(const Pass& pass, ConstTensor x, Tensor logits) const;
  void predict(const Pass& pass, Tensor logits) const;
  Chunks gather_targets(const Pass& pass, const Scratch& scratch) const;
  // Fills in their losses, and returns the gradient of their logits.
  ConstTensor score(const Pass& pass, const Scratch& scratch, Range rows) const;
  void backward_table(const Pass& pass, ConstTensor x, ConstTensor d_logits, bool accumulate) const;
  void backward_table_with_weights(const Pass& pass, const Scratch& scratch, const Chunks& chunks) const;
  void apply_weights(const Pass& pass, const Scratch& scratch, Tensor d_normed) const;
  ops::SumParts parts() const { return {parallel_.own_parts(), table_.partition.grain}; }

  ResidualStream stream_;
  TensorParallel parallel_;
  const Objective& objective_;
  Index longest_chunk_;
  Index grain_;  // of the rows
  GroupId group_;
  Norm norm_;
  DropoutSite divisor_;  // of the logits, applied to the few numbers that they are made from
  float cap_;
  Table table_;  // the embedding's, if they are tied
};

}  // namespace lockstep::model
