#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "core/random.hpp"
#include "core/view.hpp"
#include "ops/convolution.hpp"
#include "ops/operands.hpp"

namespace lockstep::ops {

// In ops/update.hpp, so that a change to an optimizer compiles little.
struct Update;
struct UpdateSquares;
struct Momentum;
// In ops/integer_sum.hpp.
struct RoundedSum;
enum class Summand;
struct Survey;
struct Bounds;
struct Revision;
// In ops/routing.hpp.
struct Dispatch;
struct Routing;
struct RoutingGradient;
// In ops/recurrence.hpp.
struct Continuation;
struct ShortConvolution;
struct DeltaRule;
template <class TensorType>
struct DeltaInputs;

// A rehearsal takes the GPU's route on the CPU: its kernels, in teams of threads, and its messages.
enum class Target { cpu, gpu, rehearsal };

// Work that cannot wait until a layer is done: a network moves nothing unless it is called.
class ProgressHook {
 public:
  virtual ~ProgressHook() = default;

  // While the other threads go on working. It must be brief, and launch no kernel.
  virtual void between_tasks() = 0;
  // It may launch kernels that need no scratch memory.
  virtual void between_kernels() = 0;
};

// Every op. The portable back end defines them all, and a tuned one overrides those that matter. No kernel
// allocates, and no result depends on the number of threads, on where a buffer lies, or on a CPU's
// instruction set, unless that multiplies in bf16.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual Target target() const { return Target::cpu; }
  // From now on the tuned CPU kernels call `hook`, unless it is null, on the thread that has set it.
  virtual void set_progress_hook(ProgressHook* /*hook*/) const {}

  virtual void matmul(const Product& product) const = 0;
  // Products that are independent, with the bits that each has on its own. Any thread may ask for any of
  // them.
  virtual void grouped_matmul(Index count, const std::function<Product(Index)>& product) const {
    for (Index number = 0; number < count; ++number) matmul(product(number));
  }

  // The one op that waits for the device: it tells the host how many tokens each expert has.
  virtual void route(const Routing& routing, std::int32_t* counts_on_host) const = 0;
  // After route, with the same operands.
  virtual void route_backward(const Routing& routing, const RoutingGradient& d) const = 0;
  // y[t] = the weighted sum of token t's rows, in the order of its choices.    rows: [any, n]    y: [tokens,
  // n]
  virtual void combine_forward(const Dispatch& dispatch, ConstTensor rows, Tensor y) const = 0;
  // Replaces the rows with their gradient. Of a weight it gives the gradient by its logarithm.
  virtual void combine_backward(const Dispatch& dispatch, ConstTensor d_y, Tensor rows,
                                Matrix<float> d_log_weights) const = 0;

  // x, y, d_y, d_residual: [tokens, hidden].    d.x = d_residual + the gradient through the norm
  virtual void layer_norm_forward(const LayerNorm& norm, ConstTensor x, Tensor y) const = 0;
  virtual void layer_norm_backward(const LayerNorm& norm, ConstTensor x, ConstTensor d_y,
                                   ConstTensor d_residual, const LayerNormGradients& d,
                                   Vector<float> scratch) const = 0;

  // In place. Turning backwards is the backward pass.
  //   x: [tokens, heads * head size]
  virtual void rotate(const Rotation& rotation, const Places& places, bool backwards, Tensor x) const = 0;

  // Neither stores sequence x sequence scores.
  virtual void attention_forward(const Attention& attention) const = 0;
  virtual void attention_backward(const Attention& attention, ConstTensor d_out, const Qkv<Tensor>& d,
                                  Vector<float> scratch) const = 0;
  virtual void cached_attention(const CachedAttention& attention) const = 0;
  // A sink is one more score in each softmax of its head, which no value belongs to. This corrects the
  // results of a forward pass, with which attention_backward is right too.    sinks: [1, heads]
  virtual void add_sinks(const Attention& attention, ConstTensor sinks) const = 0;
  virtual void sinks_backward(const Attention& attention, ConstTensor sinks, ConstTensor d_out,
                              Tensor d_sinks, Vector<float> scratch) const = 0;

  // In these and the delta rule, a gradient may take the place of its input. The backward pass overwrites
  // d_y, and d_weights is dense, or empty.
  virtual void short_convolution_forward(const ShortConvolution& layer, Tensor y) const = 0;
  virtual void short_convolution_backward(const ShortConvolution& layer, Tensor d_y, Tensor d_x,
                                          Tensor d_weights, Vector<float> scratch) const = 0;
  virtual void delta_rule_forward(const DeltaRule& rule) const = 0;
  virtual void delta_rule_backward(const DeltaRule& rule, ConstTensor d_out, const DeltaInputs<Tensor>& d,
                                   Vector<float> scratch) const = 0;
  // These two read no lineage, and keep nothing for a backward pass.
  virtual void cached_short_convolution(const ShortConvolution& layer, const Continuation& next,
                                        Tensor y) const = 0;
  virtual void cached_delta_rule(const DeltaRule& rule, const Continuation& next) const = 0;

  // y = f(gate) * x, and y may be x. The backward pass turns d from y's gradient into x's, and d_gate may be
  // gate.
  virtual void gate_forward(Gating f, ConstTensor gate, ConstTensor x, Tensor y) const = 0;
  virtual void gate_backward(Gating f, ConstTensor gate, ConstTensor x, Tensor d, Tensor d_gate) const = 0;

  // x = tokens + positions, whose table may be empty.
  virtual void embed_forward(const Lookup& tokens, const Lookup& positions, Tensor x) const = 0;
  // Adds each token's term to its row of d_table in the order of the tokens, starting from zeros unless
  // `accumulate`. d_table is fp32, and the table itself is not read.
  virtual void embed_backward(const Lookup& lookup, ConstTensor d_x, Tensor d_table,
                              bool accumulate) const = 0;

  // Between x [samples, in.size()] and patches [patch_size(), samples * convolved().area()]. In the backward
  // pass each element adds up its own terms, so that nothing is scattered.
  virtual void gather_patches(const Convolution& layer, ConstTensor x, Tensor patches) const = 0;
  virtual void fold_patches(const Convolution& layer, ConstTensor d_patches, Tensor d_x) const = 0;

  // y = ReLU(the largest sum of each window + bias). y may be empty.
  //   sums: [filters, samples * convolved().area()]    y, winners: [samples, pooled().size()]
  virtual void pool_forward(const Convolution& layer, ConstTensor sums, ConstTensor bias, Tensor y,
                            Winners winners) const = 0;
  virtual void pool_backward(const Convolution& layer, ConstTensor d_y, Winners winners, Tensor d_sums,
                             Tensor d_bias) const = 0;

  // y = x where z > 0, and else 0: with x = z a ReLU, and with its gradient the backward pass. y may be z.
  virtual void rectify(ConstTensor z, ConstTensor x, Tensor y) const = 0;

  // y = residual + dropout(x). Without a residual it is its own backward pass. y may be either operand.
  virtual void dropout(const Dropout& dropout, ConstTensor x, ConstTensor residual, Tensor y) const = 0;

  // Each row's loss. Overwrites the logits [tokens, vocabulary] with the gradient of scale * (sum of losses).
  // A row whose target is negative has a loss and a gradient of zero.
  virtual void cross_entropy(Tensor logits, SumParts parts, TokenIds targets, float scale,
                             Vector<float> losses) const = 0;
  // The same for one part, in two halves, between which all parts exchange their summaries. On a CPU the bits
  // are the same.
  virtual void summarise_logits(const LogitPart& part, Vector<LogitSummary> summaries) const = 0;
  virtual void finish_cross_entropy(const LogitPart& part, Matrix<const LogitSummary> of_all_parts,
                                    float scale, Vector<float> losses) const = 0;
  virtual void compare_replies(const Preferences& pairs) const = 0;
  // Row t of x times factors[t].
  virtual void scale_rows(Vector<const float> factors, Tensor x) const = 0;
  // hits[t] = 1 if targets[t] is the first of the largest logits in row t, and else 0.
  virtual void mark_hits(ConstTensor logits, TokenIds targets, Vector<float> hits) const = 0;

  // Between any two precisions, rounding to nearest even.
  virtual void convert(ConstTensor from, Tensor to) const = 0;

  virtual void ordered_sum(const OrderedSum& sum) const = 0;
  // But for the squares, these four have the same bits on every back end.
  virtual void add_rounded(const RoundedSum& sum) const = 0;
  virtual void add_exactly(Summand type, Vector<const std::byte> term, Memory sum) const = 0;
  virtual void survey_bounds(const Bounds& bounds, Vector<Survey> surveys) const = 0;
  virtual void revise_grids(const Bounds& bounds, const Revision& revision) const = 0;
  // These two have the same bits on every back end. The second changes neither weights nor moments.
  virtual void update(const Update& update) const = 0;
  virtual void measure_update(const Update& update, const UpdateSquares& squares) const = 0;

  // Muon's ops, beside its products.
  virtual void advance_momentum(const Momentum& momentum) const = 0;
  // y = x * norm / max(the Frobenius norm of x, least). y may be x.    scratch: [rows + 1]
  virtual void normalise(ConstTensor x, float norm, float least, Tensor y, Vector<float> scratch) const = 0;
  // Both have one precision.
  virtual void transpose(ConstTensor from, Tensor to) const = 0;

  // values[i] = mean + deviation * (standard normal number first + i of `key`)
  virtual void fill_normal(RandomKey key, Index first, float mean, float deviation,
                           Vector<float> values) const = 0;
};

// AArch64's two, RISC-V's, POWER's, and then x86-64's. Those with bf16, and amx, add only products of bf16.
enum class InstructionSet { portable, neon, neon_bf16, rvv, vsx, avx2, avx512, avx512_bf16, amx };

constexpr std::array<std::string_view, 9> kInstructionSetNames = {
    "portable", "neon", "neon-bf16", "rvv", "vsx", "avx2", "avx512", "avx512-bf16", "amx"};

constexpr std::string_view name_of(InstructionSet set) { return kInstructionSetNames[static_cast<int>(set)]; }

// Nothing for any other word, such as auto.
constexpr std::optional<InstructionSet> instruction_set_named(std::string_view name) {
  for (std::size_t set = 0; set < kInstructionSetNames.size(); ++set) {
    if (name == kInstructionSetNames[set]) return static_cast<InstructionSet>(set);
  }
  return std::nullopt;
}

// Whether a processor that has `set` also has `part`.
constexpr bool includes(InstructionSet set, InstructionSet part) {
  if (set == InstructionSet::neon_bf16 && part == InstructionSet::neon) return true;
  return part == set || part == InstructionSet::portable || (InstructionSet::avx2 <= part && part < set);
}

constexpr bool multiplies_in_bf16(InstructionSet set) {
  return set == InstructionSet::neon_bf16 || set > InstructionSet::avx512;
}

// As much of `set` as work in this precision uses.
constexpr InstructionSet used_part(InstructionSet set, Precision precision) {
  if (precision == Precision::bf16) return set;
  if (set == InstructionSet::neon_bf16) return InstructionSet::neon;
  return set > InstructionSet::avx512 ? InstructionSet::avx512 : set;
}

// The widest that both this build and this processor have.
InstructionSet widest_instruction_set();

// Needs a Device, which must outlive the result.
std::unique_ptr<Kernels> make_kernels(InstructionSet set);

// Over the whole time, or from each thread's fastest moment, which other work on the machine does not lower.
enum class Timing { mean, fastest };

// FLOP/s of the multiply-adds that train in `precision`, independent and on all threads, measured for about
// `seconds`; none for `portable`.
std::optional<double> measure_peak(InstructionSet set, double seconds, Timing timing = Timing::mean,
                                   Precision precision = Precision::fp32);

}  // namespace lockstep::ops
