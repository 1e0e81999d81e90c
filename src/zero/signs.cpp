#include "zero/signs.hpp"

#include <algorithm>
#include <numeric>

namespace lockstep::zero {
namespace {

using ops::SignPacket;

Index blocks_in(const model::Parameter& parameter) { return ceil_div(parameter.size(), ops::kBlock); }

Index blocks_in(const model::ParameterList& parameters) {
  Index blocks = 0;
  for (ParameterId id = 0; id < parameters.count(); ++id) blocks += blocks_in(parameters[id]);
  return blocks;
}

Vector<float> floats_from(const ops::Allocation& errors, Index packet, Index count) {
  return {vector_of<float>(errors.memory()).data + packet * SignPacket::kElements, count};
}

}  // namespace

Signs::Signs(const comm::Communicator& ranks, comm::Transport& transport, comm::Collectives& collectives,
             const Sharding& sharding, const ops::Kernels& kernels)
    : ranks_(ranks.duplicate()),
      collectives_(collectives),
      sharding_(sharding),
      layout_(sharding.signs()),
      kernels_(kernels),
      share_(layout_.share(ranks.rank())),
      signs_(vector_of<SignPacket>(transport.allocate("zero::signs", layout_.sign_bytes()))),
      worker_errors_("zero::worker_errors", SignLayout::error_bytes(layout_.packets())),
      server_errors_("zero::server_errors", SignLayout::error_bytes(share_.size())),
      inbox_("zero::proposals", layout_.inbox_bytes(ranks.rank())),
      sent_(layout_.packets()),
      received_(ranks.size() * share_.size()),
      block_squares_("zero::local_squares", blocks_in(sharding.layout().parameters()) * Index{sizeof(float)}),
      host_squares_(blocks_in(sharding.layout().parameters())),
      squared_norms_(sharding.layout().parameters().count()),
      all_norms_(ranks.size() * squared_norms_.size()) {}

std::span<const double> Signs::squared_norms(const Gradients& gradients) {
  const Layout& layout = sharding_.layout();
  const model::ParameterList& parameters = layout.parameters();
  std::ranges::fill(squared_norms_, 0.0);
  if (gradients.has_own_sum()) {
    const Vector<float> squares = vector_of<float>(block_squares_.memory());
    Range blocks;
    for (GroupId group = 0; group < layout.group_count(); ++group) {
      layout.for_each_tensor(group, layout.whole(group), [&](const Segment& segment) {
        const Vector<float> sum = gradients.own_sums().of(group).floats(segment.in_group);
        const Tensor none = row_of(sum).slice_rows({});
        blocks = {blocks.end, blocks.end + blocks_in(parameters[segment.parameter])};
        kernels_.ordered_sum({.terms = {row_of(sum), none, none},
                              .accumulate = false,
                              .sum = sum,
                              .block_squares = squares.slice(blocks)});
      });
    }
    ops::copy_to_host(squares, host_squares_.data());
    auto square = host_squares_.begin();
    for (ParameterId id = 0; id < parameters.count(); square += blocks_in(parameters[id++]))
      squared_norms_[id] = std::accumulate(square, square + blocks_in(parameters[id]), 0.0);
  }
  ranks_.all_gather<double>(squared_norms_, all_norms_, "the gradient's norm");
  std::ranges::fill(squared_norms_, 0.0);
  for (Index i = 0; i < std::ssize(all_norms_); ++i) squared_norms_[i % parameters.count()] += all_norms_[i];
  return squared_norms_;
}

Range Signs::served_packets(ParameterId id) const {
  const Range packets = layout_.packets_of(id);
  return {std::clamp(packets.begin, share_.begin, share_.end),
          std::clamp(packets.end, share_.begin, share_.end)};
}

Errors Signs::errors(ParameterId id) const {
  const Index size = sharding_.layout().parameters()[id].size();
  const Index first = layout_.packets_of(id).begin;
  const auto element_at = [&](Index packet) {
    return std::clamp<Index>((packet - first) * SignPacket::kElements, 0, size);
  };
  const Range packets = served_packets(id);
  const Range served{element_at(packets.begin), element_at(packets.end)};
  return {.worker = floats_from(worker_errors_, first, size),
          .served = served,
          .server = floats_from(server_errors_, packets.begin - share_.begin, served.size())};
}

// Through the host, which costs little at this size, and works with any MPI.
void Signs::exchange_proposals() {
  ops::copy_to_host(signs_, sent_.data());
  for (int distance = 0; distance < ranks_.size(); ++distance) {
    const int peer = (ranks_.rank() + distance) % ranks_.size();
    const Range theirs = layout_.share(peer);
    const std::span row = std::span(received_).subspan(peer * share_.size(), share_.size());
    ranks_.receive(std::as_writable_bytes(row), peer, /*tag=*/0, pending_);
    ranks_.send(std::as_bytes(std::span(sent_).subspan(theirs.begin, theirs.size())), peer, /*tag=*/0,
                pending_);
  }
  pending_.wait("the others' signs");
  ops::copy_to_device(received_.data(), vector_of<SignPacket>(inbox_.memory()));
}

void Signs::average() {
  exchange_proposals();
  const Matrix<const SignPacket> proposals{vector_of<SignPacket>(inbox_.memory()).data, ranks_.size(),
                                           share_.size(), share_.size()};
  for (ParameterId id = 0; id < sharding_.layout().parameters().count(); ++id) {
    const Range packets = served_packets(id);
    if (packets.empty()) continue;
    ops::average_signs(proposals.slice_cols({packets.begin - share_.begin, packets.end - share_.begin}),
                       errors(id).server, signs_.slice(packets));
  }

  // A gather only copies, so packets can pass for fp32 numbers.
  constexpr Index kWords = sizeof(SignPacket) / sizeof(float);
  const comm::Partition parts = [this](int rank) {
    return Range{layout_.share(rank).begin * kWords, layout_.share(rank).end * kWords};
  };
  const Tensor words =
      dense_tensor(reinterpret_cast<std::byte*>(signs_.data), Precision::fp32, 1, signs_.size * kWords);
  collectives_.wait(collectives_.start(comm::AllGather{words.slice_cols(parts(ranks_.rank())), words, parts}),
                    "the averaged signs");
}

}  // namespace lockstep::zero
