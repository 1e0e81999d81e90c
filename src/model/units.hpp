#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/branches.hpp"

// A transformer's units. What passes between them is the residual stream, [tokens, hidden].
namespace lockstep::model {

// The shape of the residual stream.
struct Stream {
  BatchShape batch;
  Index hidden;

  // With only as many tokens as a pass that decodes has.
  Stream of(const Pass& pass) const {
    return pass.decoding == nullptr ? *this : Stream{{1, pass.batch.inputs.size, batch.precision}, hidden};
  }
  // Empty if `memory` is.
  Tensor in(Memory memory) const {
    return memory.empty() ? Tensor{} : Arena(batch, memory).per_token(hidden);
  }
  Index bytes() const {
    return measure(batch, [&](Arena& arena) { arena.per_token(hidden); });
  }
};

// [rows, hidden]. Each is a group of its own, so that the head can use the embedding's.
struct Table {
  GroupId group;
  ParameterId weight;
  Shares shares;  // of the rows
  Range rows;     // this part's
};

Table add_table(ParameterList& parameters, const std::string& name, Index rows, const Settings& settings,
                const Split& split = {});

class Embedding final : public Unit {
 public:
  Embedding(ParameterList& parameters, const Settings& settings, const Stream& stream, const Split& split,
            Table tokens, RandomKey dropout_key);

  std::vector<GroupId> groups() const override;
  bool backward_reads_weights() const override { return false; }
  Footprint footprint() const override;
  void forward(const Pass& pass) const override;
  void backward(const Pass& pass) const override;

 private:
  Stream stream_;
  Exchange exchange_;
  Table tokens_;
  std::optional<Table> positions_;
  DropoutSite dropout_;
};

class Block final : public Unit {
 public:
  Block(ParameterList& parameters, const std::string& name, const Settings& settings, const Stream& stream,
        const Split& split, RandomKey dropout_key);

  std::vector<GroupId> groups() const override { return {group_}; }
  Footprint footprint() const override;
  void forward(const Pass& pass) const override;
  void backward(const Pass& pass) const override;

 private:
  struct Saved {
    AttentionBranch::Saved attention;
    Tensor between;  // the stream between the branches
    MlpBranch::Saved mlp;
  };
  Saved saved(Arena& arena) const;
  // The branches take turns in the same scratch memory.
  template <class Branch>
  BranchScratch scratch(const Branch& branch, const Pass& pass) const;

  Stream stream_;
  Exchange exchange_;
  GroupId group_;
  AttentionBranch attention_;
  MlpBranch mlp_;
};

// The final norm, the logits and the loss. It takes a chunk of tokens from logits to gradients before the
// next, so that the logits of all tokens never exist together. The parts of a split vocabulary exchange
// three numbers for each token, and no logits.
class Head final : public Unit {
 public:
  Head(ParameterList& parameters, const Settings& settings, const Stream& stream, const Split& split,
       Table tokens);

  std::vector<GroupId> groups() const override { return {table_.group, group_}; }
  Footprint footprint() const override;
  void forward(const Pass& pass) const override;
  void backward(const Pass& pass) const override;

 private:
  struct Scratch {
    Tensor normed;  // [tokens, hidden]
    Tensor logits;  // [chunk, this part's vocabulary]
    Vector<float> floats;
    Memory summaries;  // [parts, chunk] of ops::LogitSummary
    Memory messages;
  };
  Scratch scratch(Arena& arena) const;
  void predict(const Pass& pass, Tensor logits) const;
  // Fills in these tokens' losses, and replaces their logits with the gradient.
  void cross_entropy(const Pass& pass, Range tokens, Tensor logits, Memory summaries) const;
  // Fills in the losses, and calls use(the chunk's tokens, the gradient of their logits) for each chunk.
  template <class Use>
  void for_each_chunk(const Pass& pass, const Scratch& scratch, const Use& use) const;

  Stream stream_;
  Exchange exchange_;
  Index chunk_;
  GroupId group_;
  Norm norm_;
  Table table_;  // the embedding's, if they are tied
};

}  // namespace lockstep::model
