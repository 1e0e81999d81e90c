#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"
#include "portable/passes.hpp"

namespace lockstep::portable {
namespace {

// What the kernels read of an attention.
struct SinkHeads {
  ConstTensor sinks;
  Tensor out;
  Vector<float> log_sums;
  Index sequence, size;

  SinkHeads(const ops::Attention& attention, ConstTensor logits)
      : sinks(logits),
        out(attention.out),
        log_sums(attention.log_sum),
        sequence(attention.sequence),
        size(attention.head_size()) {}

  KOKKOS_FUNCTION float sink(Index head) const { return ops::kLog2E * load(sinks, 0, head, 1)[0]; }
  KOKKOS_FUNCTION float& log_sum(Index token, Index head) const {
    return log_sums[(token / sequence * sinks.cols + head) * sequence + token % sequence];
  }
};

}  // namespace

void Kernels::add_sinks(const ops::Attention& attention, ConstTensor sinks) const {
  const SinkHeads heads(attention, sinks);
  for_each(
      "ops::add_sinks", heads.out.rows * sinks.cols, KOKKOS_LAMBDA(Index index) {
        const Index t = index / sinks.cols;
        const Index head = index % sinks.cols;
        const float before = heads.log_sum(t, head);
        const float excess = heads.sink(head) - before;
        const float growth = std::fmax(excess, 0.0F) + math::log2(1 + math::exp2(-std::fabs(excess)));
        heads.log_sum(t, head) = before + growth;
        const float kept = math::exp2(-growth);
        for (Index c = 0; c < heads.size; c += kPack) {
          const Index col = head * heads.size + c;
          const int width = width_at(heads.size, c);
          store(heads.out, t, col, width, kept * load(heads.out, t, col, width));
        }
      });
}

// A sink is a key whose value is 0.
void Kernels::sinks_backward(const ops::Attention& attention, ConstTensor sinks, ConstTensor d_out,
                             Tensor d_sinks, Vector<float> scratch) const {
  const SinkHeads heads(attention, sinks);
  for_each(
      "ops::sinks_backward", d_out.rows * sinks.cols, KOKKOS_LAMBDA(Index index) {
        const Index t = index / sinks.cols;
        const Index head = index % sinks.cols;
        Pack dots{};
        for (Index c = 0; c < heads.size; c += kPack) {
          const Index col = head * heads.size + c;
          const int width = width_at(heads.size, c);
          dots = dots + load(heads.out, t, col, width) * load(d_out, t, col, width);
        }
        scratch[index] = -math::exp2(heads.sink(head) - heads.log_sum(t, head)) * sum_of(dots);
      });
  sum_pieces(target(), scratch, d_out.rows, d_sinks);
}

}  // namespace lockstep::portable
