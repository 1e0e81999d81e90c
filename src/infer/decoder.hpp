#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/unit.hpp"
#include "ops/device.hpp"

namespace lockstep::infer {

struct Capacity {
  Index tokens;      // in one pass: the model was made for this many
  Index slots;       // sequences at once
  Index positions;   // of each sequence
  Index vocabulary;  // logits of a token
};

struct Token {
  std::int32_t id;
  std::int32_t slot;
  std::int32_t position;
};

// Runs a model's units forward over the next tokens of some sequences, and owns all the memory that this
// takes beside the weights: the key/value cache, and the activations of one unit.
class Decoder {
 public:
  // The model, the kernels and the weights must outlive it.
  Decoder(const model::Model& model, const ops::Kernels& kernels, std::span<const Tensor> weights,
          const Capacity& capacity);

  // What the constructor would allocate.
  static Index bytes(const model::Model& model, const Capacity& capacity);

  const Capacity& capacity() const { return capacity_; }

  // Every earlier position of a token's slot must have been in this pass or in one before. Returns the logits
  // of the last `wanted` tokens, which are at most one for each slot: [wanted, vocabulary], valid until the
  // next call.
  std::span<float> run(std::span<const Token> tokens, Index wanted);

 private:
  struct Buffers {
    Memory stream[2];  // a unit's input and its output
    Memory saved;
    Memory scratch;
    Memory indices;  // ids, slots and positions
    Memory logits;
    std::vector<Memory> caches;  // for each unit
    Index bytes = 0;

    // Without memory it only counts.
    Buffers(const model::Model& model, const Capacity& capacity, Memory memory);
  };

  const model::Model& model_;
  const ops::Kernels& kernels_;
  std::span<const Tensor> weights_;
  Capacity capacity_;
  ops::Allocation allocation_;
  Buffers buffers_;
  std::vector<std::int32_t> indices_;
  std::vector<float> logits_;
};

}  // namespace lockstep::infer
