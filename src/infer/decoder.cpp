#include "infer/decoder.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::infer {
namespace {

constexpr Index kIndices = sizeof(Token) / sizeof(std::int32_t);

// Longer passes hide their launches, and each graph takes some of a GPU's memory.
constexpr Index kMostTokensInGraph = 128;

Index cached_positions(const Capacity& capacity) { return round_up(capacity.positions, ops::kCacheBlock); }

Index logit_bytes(const Capacity& capacity) {
  return capacity.slots * capacity.vocabulary * Index{sizeof(float)};
}

Index cache_bytes(const model::Unit& unit, const Capacity& capacity) {
  return round_up(unit.cache_bytes(cached_positions(capacity)) * capacity.slots, 64);
}

Index cache_bytes(const model::Model& model, const Capacity& capacity) {
  Index total = 0;
  for (const auto& unit : model.units) total += cache_bytes(*unit, capacity);
  return total;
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
  }
  for (Memory& buffer : stream) buffer = take(most.output);
  saved = take(most.saved);
  scratch = take(most.decoding_scratch);
  indices = take(capacity.tokens * Index{sizeof(Token)});
  logits = take(logit_bytes(capacity));
}

Index Decoder::bytes(const model::Model& model, const Capacity& capacity) {
  return cache_bytes(model, capacity) + shared_bytes(model, capacity);
}

Index Decoder::shared_bytes(const model::Model& model, const Capacity& capacity) {
  return Buffers(model, capacity, {}).bytes;
}

Decoder::Decoder(const model::Model& model, const ops::Kernels& kernels, std::span<const Tensor> weights,
                 const Capacity& capacity, const Team* team)
    : model_(model),
      kernels_(kernels),
      weights_(weights),
      capacity_(capacity),
      team_(team),
      cache_("infer::cache", cache_bytes(model, capacity)),
      own_buffers_("infer::decoder", team == nullptr ? shared_bytes(model, capacity) : 0),
      buffers_(model, capacity, team == nullptr ? own_buffers_.memory() : team->shared),
      indices_(kIndices * capacity.tokens),
      logits_(kernels.target() == ops::Target::cpu ? 0 : capacity.slots * capacity.vocabulary) {
  const bool has_peers = team != nullptr && team->ranks.size() > 1;
  if (kernels.target() != ops::Target::cpu && !has_peers) graphs_.resize(kMostTokensInGraph);
  Range place;
  for (const auto& unit : model.units) {
    place = {place.end, place.end + cache_bytes(*unit, capacity)};
    caches_.push_back(cache_.memory().slice(place));
  }
}

std::span<float> Decoder::run(std::span<const Token> tokens, Index wanted,
                              std::span<const model::PrefixCopy> copies) {
  const Index count = std::ssize(tokens);
  for (Index t = 0; t < count; ++t) {
    indices_[t] = tokens[t].id;
    indices_[count + t] = tokens[t].slot;
    indices_[2 * count + t] = tokens[t].position;
    indices_[3 * count + t] = tokens[t].length;
  }
  copies_.assign(copies.begin(), copies.end());
  Order order{count, wanted, std::ssize(copies)};
  broadcast(order);
  run_units(order);
  const auto logits = vector_of<float>(buffers_.logits).slice({0, wanted * capacity_.vocabulary});
  if (logits_.empty()) return {logits.data, logits.data + logits.size};
  ops::copy_to_host(logits, logits_.data());
  return std::span(logits_).first(logits.size);
}

void Decoder::follow() {
  Order order;
  for (broadcast(order); order.tokens > 0; broadcast(order)) run_units(order);
}

void Decoder::dismiss() {
  Order end;
  broadcast(end);
}

void Decoder::broadcast(Order& order) {
  if (team_ == nullptr) return;
  constexpr std::string_view kAwaited = "rank 0's next tokens";
  team_->ranks.broadcast(std::as_writable_bytes(std::span(&order, 1)), 0, kAwaited);
  team_->ranks.broadcast(std::as_writable_bytes(std::span(indices_).first(kIndices * order.tokens)), 0,
                         kAwaited);
  copies_.resize(order.copies);
  team_->ranks.broadcast(std::as_writable_bytes(std::span(copies_)), 0, kAwaited);
}

void Decoder::run_units(const Order& order) {
  const auto indices = vector_of<std::int32_t>(buffers_.indices).slice({0, kIndices * order.tokens});
  ops::copy_to_device(indices_.data(), indices);
  // Such passes differ only in what the indices hold.
  const bool recurs = order.wanted == order.tokens && order.copies == 0;
  if (!recurs || order.tokens > std::ssize(graphs_)) return launch_units(order, indices);
  graphs_[order.tokens - 1].run([&] { launch_units(order, indices); });
}

void Decoder::launch_units(const Order& order, ops::TokenIds indices) const {
  const auto part = [&](Index number) { return indices.slice(piece_of(indices.size, order.tokens, number)); };
  const model::MicroBatch batch{.fields = {part(0), {}, part(2), {}, {}, part(3)}};
  model::Decoding decoding{
      .slots = part(1),
      .slot_count = capacity_.slots,
      .capacity = cached_positions(capacity_),
      .logits = dense_tensor(buffers_.logits.data, Precision::fp32, order.wanted, capacity_.vocabulary),
      .copies = copies_};
  for (Index unit = 0; unit < std::ssize(model_.units); ++unit) {
    decoding.cache = caches_[unit];
    model_.units[unit]->forward({.kernels = kernels_,
                                 .batch = batch,
                                 .weights = weights_,
                                 .input = buffers_.stream[unit % 2],
                                 .output = buffers_.stream[1 - unit % 2],
                                 .saved = buffers_.saved,
                                 .scratch = buffers_.scratch,
                                 .decoding = &decoding,
                                 .peers = team_ == nullptr ? nullptr : &team_->collectives});
  }
}

}  // namespace lockstep::infer
