#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/family.hpp"
#include "model/layers/branch.hpp"

// A transformer's units. What passes between them is this rank's rows of the ResidualStream.
namespace lockstep::model {

// [rows, hidden]. Each is a group of its own, so that the head can use the embedding's.
struct Table {
  GroupId group;
  ParameterId weight;
  Partition partition;  // of the rows
  Range rows;           // this rank's
};

// A tied table's gradient is the head's with the embedding's added in floating point, to the rows of the
// tokens. In a pipeline the head therefore hands those rows over, and keeps zeros. These are [tokens,
// hidden], in Pass::tied_rows.
void hand_over_tied_rows(const Pass& pass, const Table& table);

Table add_table(const Builder& builder, const std::string& name, Index rows, bool is_divided);

class Embedding final : public Unit {
 public:
  Embedding(const Builder& builder, Table tokens);

  std::vector<GroupId> groups() const override;
  bool backward_reads_weights() const override { return false; }
  Footprint footprint() const override;
  Tensor output_in(const Pass& pass, Memory memory) const override { return stream_.in(pass, memory); }
  double flops_per_token() const override { return 0; }
  void forward(const Pass& pass) const override;
  void backward(const Pass& pass) const override;

 private:
  struct Scratch {
    Tensor whole;
    ResidualStream::Buffers stream;
  };

  Scratch scratch(Arena& arena) const { return {stream_.take_whole(arena), stream_.buffers(arena)}; }
  ops::Lookup lookup(ops::TokenIds ids, ConstTensor table) const;

  ResidualStream stream_;
  TensorParallel parallel_;
  Table tokens_;
  float scale_;
  Index padding_id_;
  std::optional<Table> positions_;
  DropoutSite dropout_;
};

// Residual branches, in a row or in parallel. They take turns in the same scratch memory.
class Block final : public Unit {
 public:
  // `group` and all later ones hold their parameters.
  Block(const Builder& builder, GroupId group, Branches branches);

  std::vector<GroupId> groups() const override { return groups_; }
  Footprint footprint() const override { return footprint_; }
  Tensor output_in(const Pass& pass, Memory memory) const override { return stream_.in(pass, memory); }
  Index cache_bytes(Index positions) const override;
  double flops_per_token() const override { return flops_; }
  void forward(const Pass& pass) const override;
  void backward(const Pass& pass) const override;
  void serve(const Pass& pass, bool backward) const override;

 private:
  // A branch's bytes in Pass::saved.
  struct Place {
    Range residual;  // empty for the first, which has the unit's input
    Range saved;
  };

  Memory residual_of(const Pass& pass, Index branch) const;
  Memory input_of(const Pass& pass, Index branch) const {
    return residual_of(pass, is_parallel_ ? 0 : branch);
  }
  Arenas memory_of(const Pass& pass, Index branch) const;
  Pass for_branches(Pass pass) const;

  ResidualStream stream_;
  std::vector<GroupId> groups_;
  bool is_parallel_;
  Branches branches_;
  std::vector<Place> places_;
  Range adapter_scratch_;
  Footprint footprint_;
  double flops_ = 0;
};

}  // namespace lockstep::model
