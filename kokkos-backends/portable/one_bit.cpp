#include "ops/one_bit.hpp"

#include "portable/launch.hpp"

namespace lockstep::ops {
namespace {

using portable::for_each;

constexpr Index kWords = SignPacket::kWords;
// The elements that a thread takes at once: enough for a CPU's vectors, and on a GPU one access.
constexpr Index kRun = portable::kOnHost ? SignPacket::kElements : kWords;

// Adds the elements of run `number` to `values`.
KOKKOS_FORCEINLINE_FUNCTION void add_run(const SignPacket* packets, Index number, float (&values)[kRun]) {
  constexpr Index kRunsInPacket = SignPacket::kElements / kRun;
  const SignPacket packet = packets[number / kRunsInPacket];
  const auto magnitude = reinterpret_bits<std::uint32_t>(packet.magnitude);
  std::uint32_t words[kWords];
  for (Index word = 0; word < kWords; ++word)
    words[word] = packet.negative[word] >> (number % kRunsInPacket * kRun / kWords);
  for (Index i = 0; i < kRun; i += kWords) {
    for (Index word = 0; word < kWords; ++word) {
      values[i + word] += reinterpret_bits<float>(magnitude | words[word] << 31);
      words[word] >>= 1;
    }
  }
}

KOKKOS_FORCEINLINE_FUNCTION SignPacket pack(const float* values, Index count) {
  SignPacket packet{};
  float sums[kWords] = {};
  const auto add = [&](Index bit, Index word) {
    const float value = values[bit * kWords + word];
    packet.negative[word] |= reinterpret_bits<std::uint32_t>(value) >> 31 << bit;
    sums[word] += std::fabs(value);
  };
  for (Index bit = 0; bit < count / kWords; ++bit) {
    for (Index word = 0; word < kWords; ++word) add(bit, word);
  }
  for (Index word = 0; word < kWords; ++word) {
    if (word < count % kWords) add(count / kWords, word);
    packet.magnitude += sums[word];
  }
  packet.magnitude /= static_cast<float>(count);
  return packet;
}

KOKKOS_FORCEINLINE_FUNCTION float bounded(float direction) {
  constexpr float kLargest = kLargestDirection;
  const float below = direction < kLargest ? direction : kLargest;
  return below > -kLargest ? below : -kLargest;
}

// Leaves in `values` what `signs` do not say of them.
void take_signs(Vector<float> values, Vector<SignPacket> signs) {
  for_each(
      "ops::take_signs::pack", signs.size, KOKKOS_LAMBDA(Index number) {
        const Range elements = piece_of(values.size, SignPacket::kElements, number);
        signs[number] = pack(&values[elements.begin], elements.size());
      });
  for_each(
      "ops::take_signs::subtract", ceil_div(values.size, kRun), KOKKOS_LAMBDA(Index number) {
        const Range run = piece_of(values.size, kRun, number);
        float sent[kRun] = {};
        add_run(signs.data, number, sent);
        for (Index i = run.begin; i < run.end; ++i) values[i] -= sent[i - run.begin];
      });
}

}  // namespace

void propose_signs(const OneBitAdam& coefficients, Vector<const float> gradient_sum,
                   Vector<const float> first_moment, Vector<const float> second_moment, Vector<float> error,
                   Vector<SignPacket> signs) {
  for_each(
      "ops::propose_signs", ceil_div(error.size, kRun), KOKKOS_LAMBDA(Index number) {
        const OneBitAdam rule = coefficients;  // which no store can then change
        const Range run = piece_of(error.size, kRun, number);
        for (Index i = run.begin; i < run.end; ++i) {
          const float gradient = gradient_sum.empty() ? 0 : gradient_sum[i] * rule.gradient_scale;
          const float first = rule.beta1 * first_moment[i] + rule.one_minus_beta1 * gradient;
          error[i] = bounded(first / rule.denominator(second_moment[i]) + error[i]);
        }
      });
  take_signs(error, signs);
}

void average_signs(Matrix<const SignPacket> proposals, Vector<float> error, Vector<SignPacket> signs) {
  for_each(
      "ops::average_signs", ceil_div(error.size, kRun), KOKKOS_LAMBDA(Index number) {
        const Range run = piece_of(error.size, kRun, number);
        const float share = 1 / static_cast<float>(proposals.rows);
        float sums[kRun] = {};
        for (Index rank = 0; rank < proposals.rows; ++rank) add_run(proposals.row(rank), number, sums);
        for (Index i = run.begin; i < run.end; ++i)
          error[i] = bounded(sums[i - run.begin] * share + error[i]);
      });
  take_signs(error, signs);
}

void follow_signs(const OneBitAdam& coefficients, Vector<const SignPacket> signs, Vector<float> weights,
                  Vector<float> first_moment, Vector<const float> second_moment) {
  for_each(
      "ops::follow_signs", ceil_div(weights.size, kRun), KOKKOS_LAMBDA(Index number) {
        const OneBitAdam rule = coefficients;
        const Range run = piece_of(weights.size, kRun, number);
        float directions[kRun] = {};
        add_run(signs.data, number, directions);
        for (Index i = run.begin; i < run.end; ++i) {
          const float direction = directions[i - run.begin];
          first_moment[i] = direction * rule.denominator(second_moment[i]);
          weights[i] -= rule.lr * (direction + rule.weight_decay * weights[i]);
        }
      });
}

}  // namespace lockstep::ops
