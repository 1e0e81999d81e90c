#include "forecast/dry_run.hpp"

#include <numeric>
#include <utility>

#include "forecast/kernel_work.hpp"
#include "forecast/thread_efficiency.hpp"
#include "ops/cpu_tasks.hpp"
#include "ops/routing.hpp"

namespace lockstep::forecast {
namespace {

// Kernels that compute nothing and touch no operand. Each spends the time that its shapes would
// take, so a unit's own code says what the unit costs.
//
// Where a kernel is given more passes over its operands than it makes, that stands for its arithmetic.
class KernelClock final : public ops::Kernels {
 public:
  KernelClock(const Cluster& cluster, const Rates& rates, std::function<void(double)> spend)
      : target_(cluster.target),
        threads_(cluster.on_cpus() ? cluster.threads : 1),
        rates_(rates),
        bandwidth_(memory_bandwidth_per_rank(rates, cluster)),
        spend_(std::move(spend)) {}

  ops::Target target() const override { return target_; }
  void set_progress_hook(ops::ProgressHook* hook) const override { hook_ = hook; }

  void matmul(const ops::Product& product) const override {
    compute(work_of(product, target_), rates_.flops, 1 / thread_efficiency(product, threads_));
  }
  void grouped_matmul(Index count, const std::function<ops::Product(Index)>& product) const override {
    if (target_ != ops::Target::cpu) return Kernels::grouped_matmul(count, product);
    double seconds = 0;
    for (Index number = 0; number < count; ++number) {
      const ops::Product each = product(number);
      seconds += seconds_for(work_of(each, target_), rates_.flops) /
                 thread_efficiency(each, ops::parts_of_each(count, threads_));
    }
    launch(seconds);
  }
  // All experts get as many tokens.
  void route(const ops::Routing& routing, std::int32_t* counts_on_host) const override {
    const auto [logits, tokens, experts, stride] = routing.logits;
    for (Index e = 0; e < experts; ++e)
      counts_on_host[e] =
          static_cast<std::int32_t>(share_of(tokens * routing.chosen.cols, experts, e).size());
    move(kBytesOfScore * tokens * experts);
  }
  void route_backward(const ops::Routing& routing, const ops::RoutingGradient& /*d*/) const override {
    move(kBytesOfScore * routing.logits.rows * routing.logits.cols);
  }
  void combine_forward(const ops::Dispatch& dispatch, ConstTensor /*rows*/, Tensor y) const override {
    move((dispatch.row_of.cols + 1.0) * worked(y));
  }
  void combine_backward(const ops::Dispatch& /*dispatch*/, ConstTensor /*d_y*/, Tensor rows,
                        Matrix<float> /*d_log_weights*/) const override {
    move(3 * worked(rows));
  }
  void attention_forward(const ops::Attention& attention) const override {
    compute(work_of(attention), rates_.attention_flops, 1 / thread_efficiency(attention, threads_));
  }
  void attention_backward(const ops::Attention& attention, ConstTensor /*d_out*/,
                          const ops::Qkv<Tensor>& /*d*/, Vector<float> /*scratch*/) const override {
    compute(work_of(attention), rates_.attention_flops,
            kAttentionBackward / thread_efficiency(attention, threads_));
  }
  void add_sinks(const ops::Attention& attention, ConstTensor /*sinks*/) const override {
    move(2 * worked(attention.out));
  }
  void sinks_backward(const ops::Attention& /*attention*/, ConstTensor /*sinks*/, ConstTensor d_out,
                      Tensor /*d_sinks*/, Vector<float> /*scratch*/) const override {
    move(2 * worked(d_out));
  }
  void delta_rule_forward(const ops::DeltaRule& rule) const override {
    compute(in_fp32(rule), rates_.flops, 1 / thread_efficiency(rule, threads_));
  }
  void delta_rule_backward(const ops::DeltaRule& rule, ConstTensor /*d_out*/,
                           const ops::DeltaInputs<Tensor>& /*d*/, Vector<float> /*scratch*/) const override {
    compute(in_fp32(rule), rates_.flops, 1 / thread_efficiency(rule, threads_) + kDeltaInputsBackward);
  }
  void short_convolution_forward(const ops::ShortConvolution& /*layer*/, Tensor y) const override {
    move(3 * worked(y));
  }
  void short_convolution_backward(const ops::ShortConvolution& /*layer*/, Tensor d_y, Tensor /*d_x*/,
                                  Tensor /*d_weights*/, Vector<float> /*scratch*/) const override {
    move(7 * worked(d_y));
  }
  void gate_forward(ops::Gating /*f*/, ConstTensor /*gate*/, ConstTensor x, Tensor /*y*/) const override {
    move(3 * worked(x));
  }
  void gate_backward(ops::Gating /*f*/, ConstTensor /*gate*/, ConstTensor x, Tensor /*d*/,
                     Tensor /*d_gate*/) const override {
    move(5 * worked(x));
  }

  void layer_norm_forward(const ops::LayerNorm& /*norm*/, ConstTensor x, Tensor /*y*/) const override {
    move_rows(x, 3 * worked(x));
  }
  void layer_norm_backward(const ops::LayerNorm& /*norm*/, ConstTensor x, ConstTensor /*d_y*/,
                           ConstTensor d_residual, const ops::LayerNormGradients& /*d*/,
                           Vector<float> /*scratch*/) const override {
    move_rows(x, 5 * worked(x) + worked(d_residual));
  }
  void rotate(const ops::Rotation& /*rotation*/, const ops::Places& /*places*/, bool /*backwards*/,
              Tensor x) const override {
    move_rows(x, 2 * worked(x));
  }
  void embed_forward(const ops::Lookup& /*tokens*/, const ops::Lookup& /*positions*/,
                     Tensor x) const override {
    move(3 * size_of(x));
  }
  void embed_backward(const ops::Lookup& /*lookup*/, ConstTensor d_x, Tensor d_table,
                      bool accumulate) const override {
    move(4 * worked(d_x) + (accumulate ? 0 : size_of(d_table)));
  }
  void gather_patches(const ops::Convolution& /*layer*/, ConstTensor /*x*/, Tensor patches) const override {
    move(size_of(patches));
  }
  void fold_patches(const ops::Convolution& /*layer*/, ConstTensor d_patches, Tensor /*d_x*/) const override {
    move(size_of(d_patches));
  }
  void pool_forward(const ops::Convolution& /*layer*/, ConstTensor sums, ConstTensor /*bias*/, Tensor y,
                    ops::Winners /*winners*/) const override {
    move(size_of(sums) + 2 * size_of(y));
  }
  void pool_backward(const ops::Convolution& /*layer*/, ConstTensor d_y, ops::Winners /*winners*/,
                     Tensor d_sums, Tensor /*d_bias*/) const override {
    move(4 * size_of(d_y) + size_of(d_sums));
  }
  void rectify(ConstTensor z, ConstTensor /*x*/, Tensor /*y*/) const override { move(2 * size_of(z)); }
  void mark_hits(ConstTensor logits, ops::TokenIds /*targets*/, Vector<float> /*hits*/) const override {
    move(size_of(logits));
  }
  void dropout(const ops::Dropout& /*dropout*/, ConstTensor x, ConstTensor residual,
               Tensor /*y*/) const override {
    move(3 * worked(x) + size_of(residual));
  }
  void cross_entropy(Tensor logits, ops::SumParts /*parts*/, ops::TokenIds /*targets*/, float /*scale*/,
                     Vector<float> /*losses*/) const override {
    move(2 * worked(logits));
  }
  void summarise_logits(const ops::LogitPart& part, Vector<ops::LogitSummary> /*summaries*/) const override {
    move(1.5 * worked(part.logits));
  }
  void finish_cross_entropy(const ops::LogitPart& part, Matrix<const ops::LogitSummary> /*of_all_parts*/,
                            float /*scale*/, Vector<float> /*losses*/) const override {
    move(1.5 * worked(part.logits));
  }
  void compare_replies(const ops::Preferences& /*pairs*/) const override { move(0); }
  void scale_rows(Vector<const float> /*factors*/, Tensor x) const override { move(2 * worked(x)); }
  void convert(ConstTensor from, Tensor to) const override { move(size_of(from) + size_of(to)); }
  void add_rounded(const ops::RoundedSum& sum) const override {
    const Index words = sum.earlier.rows + std::max<Index>(sum.words.rows, 1);
    move(1.0 * sum.elements.size() *
         (sum.count * bytes_per_element(sum.precision) + words * sizeof(ops::Word)));
  }
  void add_exactly(ops::Summand /*type*/, Vector<const std::byte> /*term*/, Memory sum) const override {
    move(3.0 * sum.size);
  }
  void survey_bounds(const ops::Bounds& bounds, Vector<ops::Survey> /*surveys*/) const override {
    move(1.5 * bounds.sums.size * sizeof(double));
  }
  void revise_grids(const ops::Bounds& bounds, const ops::Revision& /*revision*/) const override {
    move(2.5 * bounds.sums.size * sizeof(double));
  }
  void ordered_sum(const ops::OrderedSum& sum) const override {
    double bytes = (sum.accumulate ? 2.0 : 1.0) * sum.sum.size * sizeof(float);
    for (const ConstTensor& terms : sum.terms) bytes += size_of(terms);
    move(bytes);
  }
  void update(const ops::Update& update) const override {
    move((3.0 + 2 * update.moments.rows) * update.weights.size * sizeof(float) + size_of(update.rounded));
  }
  void measure_update(const ops::Update& update, const ops::UpdateSquares& /*squares*/) const override {
    move((2.0 + update.moments.rows) * update.weights.size * sizeof(float));
  }
  void advance_momentum(const ops::Momentum& momentum) const override {
    move(3.0 * momentum.values.size * sizeof(float) + size_of(momentum.blended));
  }
  void normalise(ConstTensor x, float /*norm*/, float /*least*/, Tensor /*y*/,
                 Vector<float> /*scratch*/) const override {
    move(3 * worked(x));
  }
  void transpose(ConstTensor from, Tensor /*to*/) const override { move(2 * worked(from)); }

  // No training step calls these.
  void cached_attention(const ops::CachedAttention& /*attention*/) const override {}
  void cached_short_convolution(const ops::ShortConvolution& /*layer*/, const ops::Continuation& /*next*/,
                                Tensor /*y*/) const override {}
  void cached_delta_rule(const ops::DeltaRule& /*rule*/, const ops::Continuation& /*next*/) const override {}
  void fill_normal(RandomKey /*key*/, Index /*first*/, float /*mean*/, float /*deviation*/,
                   Vector<float> /*values*/) const override {}

 private:
  static constexpr double kBytesOfScore = 64;

  double worked(ConstTensor tensor) const { return worked_size_of(tensor, target_); }
  // The rate is that of products in the run's precision. A GPU's have tensor cores, which the rule does
  // without.
  Work in_fp32(const ops::DeltaRule& rule) const {
    const double slower = target_ != ops::Target::cpu ? 16 : 2;
    const auto [flops, bytes] = work_of(rule);
    return {rule.out.precision == Precision::fp32 ? flops : slower * flops, bytes};
  }
  double seconds_for(Work work, const Rate& rate) const {
    return work.flops / rate.value + work.bytes / bandwidth_;
  }
  void compute(Work work, const Rate& rate, double times) const { launch(times * seconds_for(work, rate)); }
  void move(double bytes) const { launch(bytes / bandwidth_); }
  void move_rows(ConstTensor x, double bytes) const { move(bytes / thread_efficiency(x.rows, threads_)); }
  void launch(double seconds) const {
    spend_(rates_.kernel_latency.value + seconds);
    if (hook_ != nullptr && target_ == ops::Target::cpu) hook_->between_kernels();
  }

  ops::Target target_;
  Index threads_;
  const Rates& rates_;
  double bandwidth_;
  std::function<void(double)> spend_;
  mutable ops::ProgressHook* hook_ = nullptr;
};

// All ranks route as this one does.
class AllToAllClock final : public comm::AllToAll {
 public:
  AllToAllClock(const Group& ranks, int count, Timeline& timeline)
      : ranks_(ranks), count_(count), timeline_(timeline) {}

  Matrix<const std::int32_t> announce(std::span<const std::int32_t> rows) override {
    rows_.assign(rows.begin(), rows.end());
    timeline_.spend(Part::expert, ranks_.meeting());
    return {rows_.data(), count_, std::ssize(rows_), /*stride=*/0};
  }
  void dispatch(Tensor sorted, Tensor /*inbox*/) override {
    const double rows = std::accumulate(rows_.begin(), rows_.end(), 0.0);
    request_ = timeline_.start(Part::expert, Queue::expert,
                               ranks_.all_to_all(rows * sorted.stride * bytes_per_element(sorted.precision)));
  }
  void combine(Tensor inbox, Tensor sorted) override { dispatch(sorted, inbox); }
  void wait() override { timeline_.wait(Part::expert, request_); }

 private:
  const Group& ranks_;
  int count_;
  Timeline& timeline_;
  std::vector<std::int32_t> rows_;
  Request request_;
};

}  // namespace

Memory unread(Index bytes) {
  alignas(256) static std::byte origin;
  return {&origin, bytes};
}

std::unique_ptr<ops::Kernels> make_kernel_clock(const Cluster& cluster, const Rates& rates,
                                                std::function<void(double seconds)> spend) {
  return std::make_unique<KernelClock>(cluster, rates, std::move(spend));
}

double unevenness(const Cluster& cluster, const comm::Mesh& mesh) {
  return cluster.on_cpus() && mesh.tensor * mesh.data > 1 ? 0.05 : 0;
}

DryRun::DryRun(const plan::Plan& plan, const Group& parts, const Group& expert_ranks, const Cluster& cluster,
               const Rates& rates, Timeline& timeline)
    : plan_(plan),
      parts_(parts),
      timeline_(timeline),
      kernels_(make_kernel_clock(cluster, rates,
                                 [this, uneven = unevenness(cluster, plan.mesh)](double seconds) {
                                   timeline_.compute(part_, seconds);
                                   timeline_.prolong(plan_.mesh.tensor > 1 ? Part::tensor : Part::reduce,
                                                     uneven * seconds);
                                 })),
      expert_peers_(std::make_unique<AllToAllClock>(expert_ranks, plan.mesh.expert, timeline)),
      weights_(plan.model.parameters.count()),
      gradients_(plan.mesh.expert * weights_.size()) {
  const Memory per_token = unread(plan.tokens_per_micro_batch * Index{sizeof(float)});
  const ops::TokenIds ids = vector_of<std::int32_t>(per_token);
  batch_.fields = {ids, ids, ids, {}, ids, ids};
  batch_.metrics = {vector_of<float>(per_token).data, model::Objective::kMostMetrics, ids.size, 0};
  batch_.training = true;
  const zero::Sharding& sharding = plan.sharding;
  for (model::GroupId group = 0; group < sharding.layout().group_count(); ++group) {
    sharding.layout().bind(group, unread(0), sharding.layout().weight_precision(group), weights_);
    for (int term = 0; group < sharding.layout().trained_groups() && term < sharding.expert_ranks(group);
         ++term)
      sharding.layout().bind(group, unread(0), sharding.gradient_precision(group),
                             std::span(gradients_).subspan(term * weights_.size()));
  }
}

void DryRun::run(const plan::action::Compute& action) {
  part_ = action.backward ? Part::backward : Part::forward;
  action.run({.kernels = *kernels_,
              .batch = batch_,
              .weights = weights_,
              .gradients = gradients_,
              .peers = this,
              .expert_peers = expert_peers_.get()},
             [&](plan::MemoryPlan::Slot slot) { return unread(plan_.training.memory.bytes(slot)); });
}

comm::Request DryRun::exchange(const Transfer& transfer) {
  return {timeline_.start(Part::tensor, Queue::tensor, transfer).number};
}

void DryRun::wait(comm::Request request, std::string_view /*awaited*/) {
  timeline_.wait(Part::tensor, {Queue::tensor, request.number});
}

comm::Request DryRun::start(const comm::ReduceScatter& operands) {
  return exchange(parts_.reduce_scatter(operands.term.cols, operands.term.precision));
}

comm::Request DryRun::start(const comm::AllGather& operands) {
  return exchange(parts_.all_gather(size_of(operands.whole)));
}

comm::Request DryRun::start(const comm::Allreduce& operands) {
  return exchange(parts_.allreduce(operands.values.cols, operands.values.precision));
}

comm::Request DryRun::start(const comm::Broadcast& operands) {
  return exchange(parts_.all_gather(size_of(operands.values)));
}

}  // namespace lockstep::forecast
