#include "forecast/measure.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <deque>

#include "forecast/kernel_work.hpp"
#include "forecast/thread_efficiency.hpp"
#include "model/arena.hpp"
#include "ops/device.hpp"
#include "ops/stream.hpp"
#include "plan/node.hpp"

namespace lockstep::forecast {
namespace {

// Random matrices, laid out as a model's activations are. A GPU runs faster on zeros.
class Operands {
 public:
  Operands(const ops::Kernels& kernels, Precision precision)
      : kernels_(kernels), shape_{1, 1, precision, kernels.target()} {}

  Tensor matrix(Index rows, Index cols) {
    const Index bytes = model::measure(shape_, [&](model::Arena& arena) { arena.tensor(rows, cols); });
    const Tensor matrix = model::Arena(shape_, allocate(bytes)).tensor(rows, cols);
    // Drawing every element would take longer than the measurement.
    const Vector<float> values = floats(cols + rows);
    kernels_.fill_normal(RandomKey(rows).at(cols), 0, 0, 1, values);
    for (Index row = 0; row < rows; ++row)
      kernels_.convert(row_of(values.slice({row, row + cols})), matrix.slice_rows({row, row + 1}));
    return matrix;
  }
  Vector<float> floats(Index count) { return vector_of<float>(allocate(count * Index{sizeof(float)})); }

 private:
  Memory allocate(Index bytes) { return allocations_.emplace_back("forecast::operands", bytes).memory(); }

  const ops::Kernels& kernels_;
  model::BatchShape shape_;
  std::deque<ops::Allocation> allocations_;
};

double now(const Timing& timing) {
  timespec time{};
  clock_gettime(timing.ranks == nullptr ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// The mean seconds of a call, after a first one. A step is long, and so has its share of every disturbance.
template <class Call>
double time_calls(const Timing& timing, const Call& call) {
  double start = 0;
  for (Index calls = 0;; ++calls) {
    call();
    ops::wait_for_kernels();
    Index is_over = calls > 0 && now(timing) - start >= timing.seconds ? 1 : 0;
    if (timing.ranks != nullptr) is_over = timing.ranks->max(is_over, "the others to measure their rates");
    if (is_over > 0) return std::max((now(timing) - start) / calls, 1e-9);
    if (calls == 0) start = now(timing);
  }
}

// The rate at which `work` would take `seconds`.
double flops_rate(Work work, double seconds, double bandwidth) {
  return work.flops / std::max(seconds - work.bytes / bandwidth, seconds / 2);
}

// The forecast adds back what the threads lose on each shape.
double efficiency_of(const ops::Kernels& kernels, const auto& operands) {
  return kernels.target() == ops::Target::cpu ? thread_efficiency(operands, ops::thread_count()) : 1;
}

// A linear layer's three.
double measure_products(const ops::Kernels& kernels, Precision precision, Index side, double bandwidth,
                        Timing timing) {
  Operands operands(kernels, precision);
  const Tensor x = operands.matrix(side, side);
  const Tensor weight = operands.matrix(side, side);
  const Tensor out = operands.matrix(side, side);
  std::array<ops::Product, 3> products = {{{ops::plain(x), ops::transposed(weight), out},
                                           {ops::plain(x), ops::plain(weight), out},
                                           {ops::transposed(x), ops::plain(weight), out}}};
  for (ops::Product& product : products) product.may_round = true;
  const double each = time_calls(timing,
                                 [&] {
                                   for (const ops::Product& product : products) kernels.matmul(product);
                                 }) /
                      products.size();
  return flops_rate(work_of(products.front(), kernels.target()),
                    each * efficiency_of(kernels, products.front()), bandwidth);
}

double measure_attention(const ops::Kernels& kernels, Precision precision, Index sequence, Index heads,
                         double bandwidth, Timing timing) {
  constexpr Index kHeadSize = 64;
  Operands operands(kernels, precision);
  const auto matrix = [&] { return operands.matrix(sequence, heads * kHeadSize); };
  const ops::Attention attention{.in = {matrix(), matrix(), matrix()},
                                 .sequence = sequence,
                                 .heads = heads,
                                 .out = matrix(),
                                 .log_sum = operands.floats(sequence * heads)};
  const ops::Qkv<Tensor> gradients{matrix(), matrix(), matrix()};
  const Vector<float> scratch =
      operands.floats(ops::attention_scratch(sequence, heads, heads, kHeadSize, precision));
  const double both = time_calls(timing, [&] {
    kernels.attention_forward(attention);
    kernels.attention_backward(attention, attention.in.v, gradients, scratch);
  });
  return flops_rate(work_of(attention), both * efficiency_of(kernels, attention) / (1 + kAttentionBackward),
                    bandwidth);
}

// A task for each thread, and next to nothing to do in it.
double measure_latency(const ops::Kernels& kernels, Timing timing) {
  constexpr int kCalls = 1000;
  Operands operands(kernels, Precision::fp32);
  const Index length = ops::kBlock * ops::thread_count();
  const Tensor from = row_of(operands.floats(length));
  const Tensor to = row_of(operands.floats(length));
  return time_calls(timing,
                    [&] {
                      for (int call = 0; call < kCalls; ++call) kernels.convert(from, to);
                    }) /
         kCalls;
}

// `side` is that of the products.
void measure_kernels_of_size(const ops::Kernels& kernels, Precision precision, Index side, double bandwidth,
                             Timing timing, Rates& rates) {
  // As many as a model of that width has, which is more than the caches hold.
  const Index heads =
      kernels.target() == ops::Target::gpu ? 128 : round_up(ceil_div(side, 80), ops::thread_count());
  rates.flops.value = measure_products(kernels, precision, side, bandwidth, timing);
  rates.attention_flops.value =
      measure_attention(kernels, precision, std::min<Index>(side, 2048), heads, bandwidth, timing.part(0.4));
  rates.kernel_latency.value = measure_latency(kernels, timing.part(0.02));
}

}  // namespace

double measure_memory(const ops::Kernels& kernels, Index bytes, Timing timing) {
  // No power of two, which would put the vectors in the same cache sets.
  const Index length = bytes / 3 / Index{sizeof(float)} / 4112 * 4112;
  Operands operands(kernels, Precision::fp32);
  const Vector<float> all = operands.floats(3 * length);
  const Tensor terms = dense_tensor(row_of(all).data, Precision::fp32, 2, length);
  const ops::OrderedSum sum{.terms = {terms}, .accumulate = true, .sum = all.slice({2 * length, 3 * length})};
  return 4.0 * length * sizeof(float) / time_calls(timing, [&] { kernels.ordered_sum(sum); });
}

void measure_kernels(const ops::Kernels& kernels, Precision precision, double bandwidth, Timing timing,
                     Rates& rates) {
  Index side = kernels.target() == ops::Target::gpu ? 8192 : 32;
  if (kernels.target() == ops::Target::cpu)
    side = round_up(std::lround(960 * std::cbrt(ops::thread_count())), 192);
  measure_kernels_of_size(kernels, precision, side, bandwidth, timing, rates);
}

Measured probe_this_host(Precision precision, std::string_view instruction_set) {
  const ops::Device device(1);
  const ops::InstructionSet widest = ops::widest_instruction_set();
  const ops::InstructionSet asked = ops::instruction_set_named(instruction_set).value_or(widest);
  const ops::InstructionSet set = ops::used_part(ops::includes(widest, asked) ? asked : widest, precision);
  const std::unique_ptr<ops::Kernels> kernels = ops::make_kernels(set);

  constexpr Timing kTiming{0.025};
  const double bandwidth = measure_memory(*kernels, Index{64} << 20, kTiming.part(0.25));
  Rates rates{.memory_bandwidth = {bandwidth}};
  const Index side = set == ops::InstructionSet::portable ? 128 : 576;
  measure_kernels_of_size(*kernels, precision, side, bandwidth, kTiming, rates);
  return {.device = fmt::format("{}, {} kernels", plan::processor_name(), ops::name_of(set)),
          .rates = {{precision, rates}}};
}

}  // namespace lockstep::forecast
