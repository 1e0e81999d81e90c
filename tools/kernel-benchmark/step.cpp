#include <fmt/core.h>

#include <map>
#include <string>

#include "benchmarks.hpp"
#include "core/stopwatch.hpp"
#include "ops/recurrence.hpp"
#include "ops/routing.hpp"
#include "ops/update.hpp"
#include "random_steps.hpp"

namespace lockstep::benchmark {
namespace {

// The least that a kernel must do: the FLOPs that the model is credited with, or else the bytes that it
// moves.
struct Work {
  double flops = 0;
  double bytes = 0;
};

struct Total {
  Work work;
  double seconds = 0;
};
using Totals = std::map<std::string, Total>;

double bytes_of(ConstTensor tensor) {
  return 1.0 * tensor.rows * tensor.cols * bytes_per_element(tensor.precision);
}

double flops_of(const ops::Product& product) {
  return 2.0 * product.out.rows * product.out.cols * product.a.cols();
}

const char* role_of(const ops::Product& product) {
  if (product.a.transposed) return "weight gradient";
  return product.b.transposed ? "forward" : "input gradient";
}

// Two products, over the keys that the queries see.
double flops_of(const ops::Attention& attention) {
  return 4.0 * attention.out.rows * attention.scoring.mean_keys(attention.sequence) * attention.out.cols;
}

// Token by token, it has three products with the state.
double flops_of(const ops::DeltaRule& rule) {
  return 6.0 * rule.out.rows * rule.out.cols * rule.shape.key_size;
}

class TimedKernels final : public ops::Kernels {
 public:
  TimedKernels(const ops::Kernels& inner, Index vocabulary, Totals& totals)
      : inner_(inner), vocabulary_(vocabulary), totals_(totals) {}

  void matmul(const ops::Product& product) const override {
    const bool head = product.a.matrix.cols == vocabulary_ || product.out.cols == vocabulary_;
    time(fmt::format("{} products, {}", head ? "output" : "layer", role_of(product)),
         {.flops = flops_of(product)}, [&] { inner_.matmul(product); });
  }
  void grouped_matmul(Index count, const std::function<ops::Product(Index)>& product) const override {
    double flops = 0;
    for (Index number = 0; number < count; ++number) flops += flops_of(product(number));
    time(fmt::format("expert products, {}", role_of(product(0))), {.flops = flops},
         [&] { inner_.grouped_matmul(count, product); });
  }
  void route(const ops::Routing& routing, std::int32_t* counts_on_host) const override {
    time("routing", {.bytes = 8.0 * routing.logits.rows * routing.logits.cols},
         [&] { inner_.route(routing, counts_on_host); });
  }
  void route_backward(const ops::Routing& routing, const ops::RoutingGradient& d) const override {
    time("routing", {.bytes = 3 * bytes_of(d.d_logits)}, [&] { inner_.route_backward(routing, d); });
  }
  void combine_forward(const ops::Dispatch& dispatch, ConstTensor rows, Tensor y) const override {
    time("combining experts", {.bytes = (dispatch.row_of.cols + 1.0) * bytes_of(y)},
         [&] { inner_.combine_forward(dispatch, rows, y); });
  }
  void combine_backward(const ops::Dispatch& dispatch, ConstTensor d_y, Tensor rows,
                        Matrix<float> d_log_weights) const override {
    time("combining experts", {.bytes = 2 * bytes_of(rows) + bytes_of(d_y)},
         [&] { inner_.combine_backward(dispatch, d_y, rows, d_log_weights); });
  }
  void layer_norm_forward(const ops::LayerNorm& norm, ConstTensor x, Tensor y) const override {
    time("norm, forward", {.bytes = 2 * bytes_of(x)}, [&] { inner_.layer_norm_forward(norm, x, y); });
  }
  void layer_norm_backward(const ops::LayerNorm& norm, ConstTensor x, ConstTensor d_y, ConstTensor d_residual,
                           const ops::LayerNormGradients& d, Vector<float> scratch) const override {
    time("norm, backward", {.bytes = 3 * bytes_of(x) + bytes_of(d_residual)},
         [&] { inner_.layer_norm_backward(norm, x, d_y, d_residual, d, scratch); });
  }
  void rotate(const ops::Rotation& rotation, const ops::Places& places, bool backwards,
              Tensor x) const override {
    time("rotary positions", {.bytes = 2 * bytes_of(x)},
         [&] { inner_.rotate(rotation, places, backwards, x); });
  }
  void cached_attention(const ops::CachedAttention& attention) const override {
    inner_.cached_attention(attention);
  }
  void attention_forward(const ops::Attention& attention) const override {
    time("attention, forward", {.flops = flops_of(attention)}, [&] { inner_.attention_forward(attention); });
  }
  void attention_backward(const ops::Attention& attention, ConstTensor d_out, const ops::Qkv<Tensor>& d,
                          Vector<float> scratch) const override {
    time("attention, backward", {.flops = 2 * flops_of(attention)},
         [&] { inner_.attention_backward(attention, d_out, d, scratch); });
  }
  void add_sinks(const ops::Attention& attention, ConstTensor sinks) const override {
    time("sinks", {.bytes = 2 * bytes_of(attention.out)}, [&] { inner_.add_sinks(attention, sinks); });
  }
  void sinks_backward(const ops::Attention& attention, ConstTensor sinks, ConstTensor d_out, Tensor d_sinks,
                      Vector<float> scratch) const override {
    time("sinks", {.bytes = 2 * bytes_of(d_out)},
         [&] { inner_.sinks_backward(attention, sinks, d_out, d_sinks, scratch); });
  }
  void short_convolution_forward(const ops::ShortConvolution& layer, Tensor y) const override {
    time("short convolution", {.bytes = 2 * bytes_of(y)},
         [&] { inner_.short_convolution_forward(layer, y); });
  }
  void short_convolution_backward(const ops::ShortConvolution& layer, Tensor d_y, Tensor d_x,
                                  Tensor d_weights, Vector<float> scratch) const override {
    time("short convolution", {.bytes = 3 * bytes_of(d_y)},
         [&] { inner_.short_convolution_backward(layer, d_y, d_x, d_weights, scratch); });
  }
  void delta_rule_forward(const ops::DeltaRule& rule) const override {
    time("delta rule, forward", {.flops = flops_of(rule)}, [&] { inner_.delta_rule_forward(rule); });
  }
  void delta_rule_backward(const ops::DeltaRule& rule, ConstTensor d_out, const ops::DeltaInputs<Tensor>& d,
                           Vector<float> scratch) const override {
    time("delta rule, backward", {.flops = 2 * flops_of(rule)},
         [&] { inner_.delta_rule_backward(rule, d_out, d, scratch); });
  }
  void cached_short_convolution(const ops::ShortConvolution& layer, const ops::Continuation& next,
                                Tensor y) const override {
    inner_.cached_short_convolution(layer, next, y);
  }
  void cached_delta_rule(const ops::DeltaRule& rule, const ops::Continuation& next) const override {
    inner_.cached_delta_rule(rule, next);
  }
  void gate_forward(ops::Gating f, ConstTensor gate, ConstTensor x, Tensor y) const override {
    time("gates", {.bytes = 3 * bytes_of(x)}, [&] { inner_.gate_forward(f, gate, x, y); });
  }
  void gate_backward(ops::Gating f, ConstTensor gate, ConstTensor x, Tensor d, Tensor d_gate) const override {
    time("gates", {.bytes = 5 * bytes_of(x)}, [&] { inner_.gate_backward(f, gate, x, d, d_gate); });
  }
  void embed_forward(const ops::Lookup& tokens, const ops::Lookup& positions, Tensor x) const override {
    time("embedding", {.bytes = (positions.table.empty() ? 2 : 3) * bytes_of(x)},
         [&] { inner_.embed_forward(tokens, positions, x); });
  }
  void embed_backward(const ops::Lookup& lookup, ConstTensor d_x, Tensor d_table,
                      bool accumulate) const override {
    time("embedding", {.bytes = 3 * bytes_of(d_x) + (accumulate ? 0 : bytes_of(d_table))},
         [&] { inner_.embed_backward(lookup, d_x, d_table, accumulate); });
  }
  void gather_patches(const ops::Convolution& layer, ConstTensor x, Tensor patches) const override {
    time("patches", {.bytes = bytes_of(x) + bytes_of(patches)},
         [&] { inner_.gather_patches(layer, x, patches); });
  }
  void fold_patches(const ops::Convolution& layer, ConstTensor d_patches, Tensor d_x) const override {
    time("patches", {.bytes = bytes_of(d_patches) + bytes_of(d_x)},
         [&] { inner_.fold_patches(layer, d_patches, d_x); });
  }
  void pool_forward(const ops::Convolution& layer, ConstTensor sums, ConstTensor bias, Tensor y,
                    ops::Winners winners) const override {
    time("pooling", {.bytes = bytes_of(sums) + bytes_of(y)},
         [&] { inner_.pool_forward(layer, sums, bias, y, winners); });
  }
  void pool_backward(const ops::Convolution& layer, ConstTensor d_y, ops::Winners winners, Tensor d_sums,
                     Tensor d_bias) const override {
    time("pooling", {.bytes = bytes_of(d_y) + bytes_of(d_sums)},
         [&] { inner_.pool_backward(layer, d_y, winners, d_sums, d_bias); });
  }
  void rectify(ConstTensor z, ConstTensor x, Tensor y) const override {
    time("ReLU", {.bytes = 2 * bytes_of(z)}, [&] { inner_.rectify(z, x, y); });
  }
  void mark_hits(ConstTensor logits, ops::TokenIds targets, Vector<float> hits) const override {
    time("loss", {.bytes = bytes_of(logits)}, [&] { inner_.mark_hits(logits, targets, hits); });
  }
  void dropout(const ops::Dropout& dropout, ConstTensor x, ConstTensor residual, Tensor y) const override {
    time("dropout", {.bytes = 2 * bytes_of(x) + bytes_of(residual)},
         [&] { inner_.dropout(dropout, x, residual, y); });
  }
  void cross_entropy(Tensor logits, ops::SumParts parts, ops::TokenIds targets, float scale,
                     Vector<float> losses) const override {
    time("loss", {.bytes = 2 * bytes_of(logits)},
         [&] { inner_.cross_entropy(logits, parts, targets, scale, losses); });
  }
  void summarise_logits(const ops::LogitPart& part, Vector<ops::LogitSummary> summaries) const override {
    inner_.summarise_logits(part, summaries);
  }
  void finish_cross_entropy(const ops::LogitPart& part, Matrix<const ops::LogitSummary> of_all_parts,
                            float scale, Vector<float> losses) const override {
    inner_.finish_cross_entropy(part, of_all_parts, scale, losses);
  }
  void compare_replies(const ops::Preferences& pairs) const override { inner_.compare_replies(pairs); }
  void scale_rows(Vector<const float> factors, Tensor x) const override { inner_.scale_rows(factors, x); }
  void convert(ConstTensor from, Tensor to) const override {
    time("conversion", {.bytes = bytes_of(from) + bytes_of(to)}, [&] { inner_.convert(from, to); });
  }
  void ordered_sum(const ops::OrderedSum& sum) const override {
    double bytes = (sum.accumulate ? 2.0 : 1.0) * sum.sum.size * sizeof(float);
    for (const ConstTensor& terms : sum.terms) bytes += bytes_of(terms);
    time("gradient sum and norm", {.bytes = bytes}, [&] { inner_.ordered_sum(sum); });
  }
  void add_rounded(const ops::RoundedSum& sum) const override {
    const Index words = sum.earlier.rows + std::max<Index>(sum.words.rows, 1);
    const Index each = sum.count * bytes_per_element(sum.precision) + words * Index{sizeof(ops::Word)};
    time("gradient sum and norm", {.bytes = 1.0 * each * sum.elements.size()},
         [&] { inner_.add_rounded(sum); });
  }
  void add_exactly(ops::Summand type, Vector<const std::byte> term, Memory sum) const override {
    inner_.add_exactly(type, term, sum);
  }
  void survey_bounds(const ops::Bounds& bounds, Vector<ops::Survey> surveys) const override {
    inner_.survey_bounds(bounds, surveys);
  }
  void revise_grids(const ops::Bounds& bounds, const ops::Revision& revision) const override {
    inner_.revise_grids(bounds, revision);
  }
  void update(const ops::Update& update) const override {
    const double floats = (3.0 + 2.0 * update.moments.rows) * update.weights.size;
    time("update", {.bytes = floats * sizeof(float) + bytes_of(update.rounded)},
         [&] { inner_.update(update); });
  }
  void measure_update(const ops::Update& update, const ops::UpdateSquares& squares) const override {
    time("norms of the update", {.bytes = (2.0 + update.moments.rows) * update.weights.size * sizeof(float)},
         [&] { inner_.measure_update(update, squares); });
  }
  void advance_momentum(const ops::Momentum& momentum) const override {
    time("update", {.bytes = 3.0 * momentum.values.size * sizeof(float) + bytes_of(momentum.blended)},
         [&] { inner_.advance_momentum(momentum); });
  }
  void normalise(ConstTensor x, float norm, float least, Tensor y, Vector<float> scratch) const override {
    time("norms of the update", {.bytes = 3 * bytes_of(x)},
         [&] { inner_.normalise(x, norm, least, y, scratch); });
  }
  void transpose(ConstTensor from, Tensor to) const override {
    time("transposition", {.bytes = 2 * bytes_of(from)}, [&] { inner_.transpose(from, to); });
  }
  void fill_normal(RandomKey key, Index first, float mean, float deviation,
                   Vector<float> values) const override {
    inner_.fill_normal(key, first, mean, deviation, values);
  }

 private:
  template <class Call>
  void time(const std::string& name, Work work, const Call& call) const {
    const Stopwatch watch;
    call();
    const double seconds = watch.seconds();
    Total& total = totals_[name];
    total = {{total.work.flops + work.flops, total.work.bytes + work.bytes}, total.seconds + seconds};
  }

  const ops::Kernels& inner_;
  Index vocabulary_;
  Totals& totals_;
};

}  // namespace

void time_step(const comm::Communicator& ranks, const plan::Machine& machine, const Job& job) {
  const double bandwidth = ops::measure_bandwidth();
  Totals totals;
  const TimedKernels kernels(machine.kernels(), job.model.vocabulary, totals);
  RandomSteps training(ranks, job, kernels);
  std::map<std::string, std::vector<double>> seconds;
  std::vector<double> steps;
  std::vector<double> peaks;
  for (Index step = 0; step < job.train.steps; ++step) {
    totals.clear();
    steps.push_back(training.run(step));
    for (const auto& [name, total] : totals) seconds[name].push_back(total.seconds);
    peaks.push_back(*ops::measure_peak(machine.instruction_set(), 0.1 * steps.back(), ops::Timing::mean,
                                       job.train.precision));
  }

  const double peak = median(peaks);
  const double step = median(steps);
  fmt::print("Peak {:.0f} GFLOP/s, memory {:.1f} GB/s; medians of {} steps.\n\n", peak / 1e9, bandwidth / 1e9,
             steps.size());
  fmt::print("| {:<32} | {:>7} | {:>6} | {:<8} | {:>8} | {:>12} |\n|---|--:|--:|---|--:|--:|\n", "Kernel",
             "ms", "Share", "Bound by", "Bound, ms", "Bound / time");
  const auto print_row = [&](const std::string& name, Work work, double time) {
    const double bound = work.flops / peak + work.bytes / bandwidth;
    fmt::print("| {:<32} | {:7.1f} | {:5.1f}% | {:<8} | {:9.1f} | {:11.1f}% |\n", name, 1e3 * time,
               100 * time / step, work.flops > 0 ? "compute" : "memory", 1e3 * bound, 100 * bound / time);
  };
  for (const auto& [name, total] : totals) print_row(name, total.work, median(seconds[name]));
  print_row("whole step", {.flops = training.flops()}, step);
}

}  // namespace lockstep::benchmark
