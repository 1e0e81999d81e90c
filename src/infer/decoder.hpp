#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "model/unit.hpp"
#include "ops/device.hpp"
#include "ops/graph.hpp"
#include "ops/stream.hpp"

namespace lockstep::infer {

struct Capacity {
  Index tokens;      // in one pass: the model was made for this many
  Index slots;       // sequences at once
  Index positions;   // of each sequence
  Index vocabulary;  // logits of a token
  Index window = 0;  // of any layer; its cache holds one pass's tokens more
  // Unless it is 0, a sequence of more tokens than this rotates its keys otherwise. Under LongRoPE all of
  // them then change, once. Under the dynamic scaling each keeps the rotation of the length at which it was
  // made.
  Index longest_short = 0;
  bool is_dynamic = false;
  bool is_recurrent = false;  // some layer keeps only a state, and a snapshot of it
};

struct Token {
  std::int32_t id;
  std::int32_t slot;
  std::int32_t position;
  std::int32_t length = position + 1;  // of its sequence, as far as that is known
};

// The ranks among which a model is split. Rank 0 leads: it alone knows the texts and picks their tokens.
struct Team {
  const comm::Communicator& ranks;
  comm::Collectives& collectives;
  Memory shared;  // Decoder::shared_bytes of the transport's memory
};

// Runs a model's units forward over the next tokens of some sequences, and owns all the memory that this
// takes beside the weights: the key/value cache, and the activations of one unit.
class Decoder {
 public:
  // The model, the kernels, the weights and the team must outlive it. A whole model needs no team.
  Decoder(const model::Model& model, const ops::Kernels& kernels, std::span<const Tensor> weights,
          const Capacity& capacity, const Team* team = nullptr);

  // What it needs in all, and the part of that which a team's other ranks read.
  static Index bytes(const model::Model& model, const Capacity& capacity);
  static Index shared_bytes(const model::Model& model, const Capacity& capacity);

  const Capacity& capacity() const { return capacity_; }

  // Every earlier position of a token's slot must have been in this pass or in one before, and with a window
  // recently. A recurrent model needs them once each, in their order. Returns the logits of the last `wanted`
  // tokens, which are at most one for each slot: [wanted, vocabulary], valid until the next call. The
  // `copies` come first.
  std::span<float> run(std::span<const Token> tokens, Index wanted,
                       std::span<const model::PrefixCopy> copies = {});

  // A team's other ranks take their part in each of the leader's runs, until it dismisses them.
  void follow();
  void dismiss();

 private:
  // What the leader tells the others of a pass, before its indices. It has no tokens at the end.
  struct Order {
    Index tokens = 0;
    Index wanted = 0;
    Index copies = 0;
  };

  struct Buffers {
    Memory stream[2];  // a unit's input and its output
    Memory saved;
    Memory scratch;
    Memory indices;  // ids, slots, positions and lengths
    Memory logits;
    Index bytes = 0;

    // Without memory it only counts.
    Buffers(const model::Model& model, const Capacity& capacity, Memory memory);
  };

  // From the leader to the others, with `indices_` and `copies_`.
  void broadcast(Order& order);
  void run_units(const Order& order);
  void launch_units(const Order& order, ops::TokenIds indices) const;

  const model::Model& model_;
  const ops::Kernels& kernels_;
  std::span<const Tensor> weights_;
  Capacity capacity_;
  const Team* team_;
  ops::Allocation cache_;
  ops::Allocation own_buffers_;  // unless the team lends them
  std::vector<Memory> caches_;   // for each unit
  Buffers buffers_;
  std::vector<std::int32_t> indices_;
  std::vector<model::PrefixCopy> copies_;
  ops::PinnedVector<float> logits_;  // the host's copy of a GPU's
  std::vector<ops::Graph> graphs_;   // a GPU's, for passes that want the logits of all their 1, 2, ... tokens
};

}  // namespace lockstep::infer
