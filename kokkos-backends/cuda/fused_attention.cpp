#include "cuda/fused_attention.hpp"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "ops/device.hpp"
#include "ops/gpu.hpp"
#include "portable/passes.hpp"

namespace lockstep::cuda {
namespace {

constexpr Index kWorkspaceBytes = Index{5} << 28;
constexpr Index kAlignment = 16;

std::string_view why_unavailable(Precision precision) {
  if (precision == Precision::fp32) return "cuDNN has none in fp32";
  if (AttentionGraphs::version().empty()) return "this build has no cuDNN";
  return ops::gpu()->capability < 80 ? "cuDNN has none before Ampere" : "";
}

bool is_aligned(ConstTensor matrix) {
  return reinterpret_cast<std::uintptr_t>(matrix.data) % kAlignment == 0 &&
         matrix.stride * bytes_per_element(matrix.precision) % kAlignment == 0;
}

// The largest divisor of `count` of which that many fit, or 1.
Index most_that_fit(Index count, Index bytes_each) {
  constexpr Index kUsable = kWorkspaceBytes / 16 * 15;
  Index most = std::clamp<Index>(kUsable / bytes_each, 1, count);
  while (count % most != 0) --most;
  return most;
}

}  // namespace

FusedAttention::FusedAttention(Precision precision, bool deterministic)
    : deterministic_(deterministic),
      unavailable_(why_unavailable(precision)),
      workspace_("cuda::attention", unavailable_.empty() ? kWorkspaceBytes : 0),
      dropout_key_("cuda::dropout_key", 2 * kAlignment),
      graphs_(unavailable_.empty() ? AttentionGraphs::make(workspace_.memory()) : nullptr) {}

// Of one part: some samples, or some of one sample's groups of heads.
AttentionShape FusedAttention::shape_of(const ops::Attention& attention, const Matrices& matrices,
                                        bool backward) const {
  const Index group = attention.heads_per_group();
  AttentionShape shape{.precision = attention.out.precision,
                       .samples = attention.samples(),
                       .heads = attention.heads,
                       .kv_heads = attention.heads / group,
                       .sequence = attention.sequence,
                       .head_size = attention.head_size(),
                       .window = attention.scoring.window < attention.sequence ? attention.scoring.window : 0,
                       .scale = attention.score_scale(),
                       .dropout = attention.dropout.rate,
                       .backward = backward,
                       .deterministic = deterministic_};
  std::ranges::transform(matrices, shape.strides.begin(), &ConstTensor::stride);
  // The forward pass needs no room, but its masks depend on the parts.
  if (!backward && shape.dropout == 0) return shape;

  // A head takes up to 8 bytes for each element of its output. The deterministic pass, which cannot add the
  // queries' gradients atomically, also keeps the gradients of all its scores.
  const Index length = round_up(shape.sequence, 128);
  const Index head_bytes = length * (8 * shape.head_size + 8 + (deterministic_ ? 2 * length : 0));
  shape.samples = most_that_fit(shape.samples, shape.heads * head_bytes);
  if (shape.samples == 1) shape.kv_heads = most_that_fit(shape.kv_heads, group * head_bytes);
  shape.heads = shape.kv_heads * group;
  return shape;
}

std::string_view FusedAttention::refusal(const ops::Attention& attention, const Matrices& matrices,
                                         bool backward) {
  if (!unavailable_.empty()) return unavailable_;
  if (attention.out.precision == Precision::fp32) return "cuDNN has none in fp32";
  if (!attention.first_visible.empty()) return "cuDNN has no mask for the documents in a sample";
  if (!attention.branches.visible_until.empty()) return "cuDNN has no mask for choices that share a context";
  if (attention.scoring.cap > 0) return "cuDNN is not given scores with a soft cap";
  if (attention.head_size() % 8 != 0) return "cuDNN needs a head size that is a multiple of 8";
  // That aligns each head's statistics.
  if (attention.sequence % 4 != 0) return "cuDNN needs a sequence that is a multiple of 4";
  if (!std::ranges::all_of(matrices, is_aligned) || !is_aligned(row_of(attention.log_sum)))
    return "cuDNN needs rows that begin on 16 bytes";
  return graphs_->refusal(shape_of(attention, matrices, backward));
}

void FusedAttention::run(const ops::Attention& attention, const Matrices& matrices, bool backward,
                         Vector<float> statistics) {
  const ops::Region region(backward ? "cudnn::attention::backward" : "cudnn::attention::forward");
  const AttentionShape part = shape_of(attention, matrices, backward);
  for (Index sample = 0; sample < attention.samples(); sample += part.samples) {
    for (Index head = 0; head < attention.heads; head += part.heads) {
      std::array<const void*, kOperands> operands{};
      for (int operand = 0; operand < kMatrices; ++operand) {
        const ConstTensor matrix = matrices[operand];
        if (matrix.empty()) continue;
        const Index col = head * matrix.cols / attention.heads;
        operands[operand] =
            matrix.data + (sample * part.sequence * matrix.stride + col) * bytes_per_element(part.precision);
      }
      const Index first_query = (sample * attention.heads + head) * part.sequence;
      operands[kStatistics] = statistics.data + first_query;
      if (attention.dropout.active()) {
        // The offset stays 0.
        const Vector<std::int64_t> seed = vector_of<std::int64_t>(dropout_key_.memory()).slice({0, 1});
        const RandomKey key =
            attention.dropout.key.at(attention.dropout.first_row + attention.dropout_row(sample, head));
        portable::fill(seed, static_cast<std::int64_t>(key.bits() >> 1));
        operands[kSeed] = seed.data;
        operands[kOffset] = dropout_key_.memory().data + kAlignment;
      }
      graphs_->run(part, operands);
    }
  }
}

std::string_view FusedAttention::forward_refusal(const ops::Attention& attention) {
  const auto& [q, k, v] = attention.in;
  const std::string_view why = refusal(attention, {q, k, v, attention.out}, /*backward=*/false);
  if (!why.empty() || !attention.dropout.active()) return why;
  // A gradient will lie much as what it is the gradient of.
  return refusal(attention, {q, k, v, attention.out, attention.out, q, k, v}, /*backward=*/true);
}

std::string_view FusedAttention::forward(const ops::Attention& attention) {
  if (const std::string_view why = forward_refusal(attention); !why.empty()) return why;
  const auto& [q, k, v] = attention.in;
  run(attention, {q, k, v, attention.out}, /*backward=*/false, attention.log_sum);
  portable::scale(attention.log_sum, ops::kLog2E, attention.log_sum);
  return {};
}

std::string_view FusedAttention::backward(const ops::Attention& attention, ConstTensor d_out,
                                          const ops::Qkv<Tensor>& d, Vector<float> scratch) {
  if (const std::string_view why = forward_refusal(attention); !why.empty()) return why;
  const auto& [q, k, v] = attention.in;
  const Matrices matrices{q, k, v, attention.out, d_out, d.q, d.k, d.v};
  const Vector<float> statistics = scratch.slice({0, attention.log_sum.size});
  const std::string_view why = is_aligned(row_of(statistics))
                                   ? refusal(attention, matrices, /*backward=*/true)
                                   : "cuDNN needs rows that begin on 16 bytes";
  if (!why.empty() && attention.dropout.active()) {
    throw std::runtime_error("attention's backward pass cannot repeat the forward pass's dropout: " +
                             std::string(why) + "; set model.attention_dropout = 0");
  }
  if (!why.empty()) return why;
  portable::scale(attention.log_sum, 1 / ops::kLog2E, statistics);
  run(attention, matrices, /*backward=*/true, statistics);
  return {};
}

}  // namespace lockstep::cuda
