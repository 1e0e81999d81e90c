#pragma once

#include <array>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/random.hpp"
#include "core/view.hpp"
#include "model/parameter.hpp"
#include "ops/kernels.hpp"

namespace lockstep::comm {
class AllToAll;
class Collectives;
}  // namespace lockstep::comm

namespace lockstep::model {

// What a sample may have. An objective says which of them a batch holds.
enum class Field {
  inputs,         // token ids
  targets,        // token ids, or an image's label; a negative one does not count
  positions,      // of the tokens
  first_visible,  // the first token of its sample that each attends to; may be empty if that is always 0
  pixels,         // fp32
  lengths,        // of each token's sequence, for a rotation that depends on it
  pairs,          // the numbers of a sample's pairs, for the host
  visible_until,  // see ops::Branches

  // The engine works these out for the whole micro-batch. With the first two it moves the targets that count
  // to the front. They may be empty where all do.
  token_of_target,  // -1 after those that count
  target_of_token,  // -1 for a token without one
  reply_ends,       // ops::Preferences has these two
  reference,        // fp32
};
constexpr int kFields = static_cast<int>(Field::reference) + 1;

struct MicroBatch {
  std::array<ops::TokenIds, kFields> fields;  // each [samples, its words]
  Matrix<float> metrics;                      // [the objective's metrics, targets], for the last unit to fill
  Index first_sample;                         // counted over the whole run
  bool training;                              // dropout is on
  float loss_gradient;                        // what the backward pass starts from, for each target
  Index counted = 0;                          // the targets in Field::token_of_target
  bool by_target = false;  // the first metric is each target's cross-entropy, whatever the objective
  Index window = 0;        // unless it is 0: Field::first_visible lets no token see more keys than this
  Matrix<float> loads;     // [layers, ops::Load], for the routers to fill; may be empty

  ops::TokenIds operator[](Field field) const { return fields[static_cast<int>(field)]; }
  // What the loss is a sum over: the pairs if there are any, and else the targets.
  Index terms() const {
    return (*this)[Field::reply_ends].empty() ? counted : (*this)[Field::reply_ends].size / 2;
  }
  Vector<float> metric(Index number) const { return {metrics.row(number), metrics.cols}; }
};

// One slot of the cache takes over the first positions of another. A recurrent state cannot go back to an
// earlier position, so each slot also has a snapshot of it, whose number is the slot's +
// Decoding::slot_count.
struct PrefixCopy {
  std::int32_t from, to, positions;
};

// What a forward pass needs to continue sequences. Its batch then has only inputs, positions and lengths, and
// may have fewer tokens than the model was made for.
struct Decoding {
  ops::TokenIds slots;  // [tokens]: the sequence of each
  Index slot_count;
  Index capacity;  // positions in a slot, in whole blocks of ops::kCacheBlock
  Memory cache;    // this unit's own, from pass to pass
  Tensor logits;   // fp32, [any, vocabulary]: the last unit fills it for that many tokens at the end

  std::span<const PrefixCopy> copies;  // on the host; made in their order, before the tokens are cached
};

// All that a unit borrows for one call. It keeps nothing between calls but what it writes here.
struct Pass {
  const ops::Kernels& kernels;
  const MicroBatch& batch;
  std::span<const Tensor> weights;    // by ParameterId
  std::span<const Tensor> gradients;  // by ParameterId; backward only; see gradients_from
  Memory input;                       // the output of the unit before
  Memory output;                      // forward only; empty when a recomputation wants only `saved`
  Memory d_output;                    // backward only
  Memory d_input;                     // backward only
  Memory saved;                       // from the forward pass to the backward pass, which may overwrite it
  Memory scratch;
  bool adds_to_tied = false;  // backward only: a later unit has begun the gradient of a group that both name
  // Backward only, where those two are the ends of a pipeline: the rows of that gradient that the first adds
  // to.
  Memory tied_rows;
  const Decoding* decoding = nullptr;
  // The other tensor ranks, which make the same call. They read and write the memory above.
  comm::Collectives* peers = nullptr;
  comm::AllToAll* expert_peers = nullptr;  // likewise, the other expert-parallel ranks
  Memory adapter_scratch;                  // which a block sets aside for its linear layers

  // An expert's gradient has a term for each of those ranks' micro-batches, whose tables follow each other.
  std::span<const Tensor> gradients_from(int expert_rank) const {
    return gradients.subspan(expert_rank * weights.size(), weights.size());
  }
};

// Bytes.
struct Footprint {
  Index output = 0;
  Index saved = 0;
  Index forward_scratch = 0;
  Index backward_scratch = 0;
  Index decoding_scratch = 0;
  Index tied_rows = 0;  // of the first unit
};

// A piece of a model that runs with all its weights at hand.
class Unit {
 public:
  virtual ~Unit() = default;

  // Only the first unit and the last may name the same group, which ties them.
  virtual std::vector<GroupId> groups() const = 0;
  virtual bool backward_reads_weights() const { return true; }
  virtual Footprint footprint() const = 0;
  // Its output, or that output's gradient, without the padding between rows. Audits compare these.
  virtual Tensor output_in(const Pass& /*pass*/, Memory /*memory*/) const { return {}; }
  // That decoding keeps of one sequence, with a Decoding::capacity of `positions`.
  virtual Index cache_bytes(Index /*positions*/) const { return 0; }
  // Of all tensor ranks together, forward and backward, without recomputation and without the masked half of
  // attention. A multiply-add is 2 FLOPs in the forward pass, and 4 in the backward pass.
  virtual double flops_per_token() const = 0;
  // Two parts of that, for a model that is not all trained.
  virtual double forward_flops() const { return flops_per_token() / 3; }
  virtual double gradient_flops(const Parameter& weight) const {
    return weight.shape.size() > 1 ? 2.0 * weight.whole_size() * (weight.expert ? weight.expert->share : 1)
                                   : 0;
  }

  virtual void forward(const Pass& pass) const = 0;
  virtual void backward(const Pass& pass) const = 0;
  // In place of those, on a rank without a micro-batch: what its experts do for the others' tokens.
  virtual void serve(const Pass& /*pass*/, bool /*backward*/) const {}
};

// Some rows of a matrix, to which LoRA adds scale * B A. A and B are rows of two parameters.
struct AdaptedRows {
  ParameterId matrix, a, b;
  Range rows;
  Index a_row, b_row;              // their first
  std::vector<std::string> names;  // that lora.targets can match; transformers' is the last
};

// Units in a row. The last one computes the losses, and does so in its backward pass too: training never
// calls its forward pass.
struct Model {
  ParameterList parameters;
  std::vector<std::unique_ptr<Unit>> units;
  double flops_per_token = 0;  // of the units together, less the work that freezing saves
  Index layers = 0;            // as a user counts them
  std::vector<AdaptedRows> adapters;
  Index adapter_scratch = 0;  // the most bytes that one of them needs

  // The most tensor ranks that can each have something of everything, and the key that says so.
  struct Limit {
    std::string_view key;
    Index most = std::numeric_limits<Index>::max();
  } tensor_limit;
};

}  // namespace lockstep::model
