#include "infer/decoder.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::infer {
namespace {

Index cached_positions(const Capacity& capacity) { return round_up(capacity.positions, ops::kCacheBlock); }

Index logit_bytes(const Capacity& capacity) {
  return capacity.slots * capacity.vocabulary * Index{sizeof(float)};
}

}  // namespace

Decoder::Buffers::Buffers(const model::Model& model, const Capacity& capacity, Memory memory) {
  const auto take = [&](Index size) {
    const Index start = std::exchange(bytes, bytes + round_up(size, 64));
    return memory.empty() ? Memory{} : memory.slice({start, start + size});
  };
  model::Footprint most;
  for (const auto& unit : model.units) {
    const model::Footprint footprint = unit->footprint();
    most.output = std::max(most.output, footprint.output);
    most.saved = std::max(most.saved, footprint.saved);
    most.decoding_scratch = std::max(most.decoding_scratch, footprint.decoding_scratch);
    caches.push_back(take(footprint.cache_per_position * capacity.slots * cached_positions(capacity)));
  }
  for (Memory& buffer : stream) buffer = take(most.output);
  saved = take(most.saved);
  scratch = take(most.decoding_scratch);
  indices = take(capacity.tokens * Index{sizeof(Token)});
  logits = take(logit_bytes(capacity));
}

Index Decoder::bytes(const model::Model& model, const Capacity& capacity) {
  return Buffers(model, capacity, {}).bytes + logit_bytes(capacity);
}

Decoder::Decoder(const model::Model& model, const ops::Kernels& kernels, std::span<const Tensor> weights,
                 const Capacity& capacity)
    : model_(model),
      kernels_(kernels),
      weights_(weights),
      capacity_(capacity),
      allocation_("infer::decoder", Buffers(model, capacity, {}).bytes),
      buffers_(model, capacity, allocation_.memory()),
      indices_(3 * capacity.tokens),
      logits_(capacity.slots * capacity.vocabulary) {}

std::span<float> Decoder::run(std::span<const Token> tokens, Index wanted) {
  const Index count = std::ssize(tokens);
  for (Index t = 0; t < count; ++t) {
    indices_[t] = tokens[t].id;
    indices_[count + t] = tokens[t].slot;
    indices_[2 * count + t] = tokens[t].position;
  }
  const auto indices = vector_of<std::int32_t>(buffers_.indices).slice({0, 3 * count});
  ops::copy_to_device(indices_.data(), indices);

  const model::MicroBatch batch{.inputs = indices.slice({0, count}),
                                .positions = indices.slice({2 * count, 3 * count})};
  model::Decoding decoding{
      .slots = indices.slice({count, 2 * count}),
      .slot_count = capacity_.slots,
      .capacity = cached_positions(capacity_),
      .logits = dense_tensor(buffers_.logits.data, Precision::fp32, wanted, capacity_.vocabulary)};
  for (Index unit = 0; unit < std::ssize(model_.units); ++unit) {
    decoding.cache = buffers_.caches[unit];
    model_.units[unit]->forward({.kernels = kernels_,
                                 .batch = batch,
                                 .weights = weights_,
                                 .input = buffers_.stream[unit % 2],
                                 .output = buffers_.stream[1 - unit % 2],
                                 .saved = buffers_.saved,
                                 .scratch = buffers_.scratch,
                                 .decoding = &decoding});
  }
  const Index size = wanted * capacity_.vocabulary;
  ops::copy_to_host(vector_of<float>(buffers_.logits).slice({0, size}), logits_.data());
  return std::span(logits_).first(size);
}

}  // namespace lockstep::infer
