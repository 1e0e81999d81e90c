#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "comm/axes.hpp"
#include "core/exact_sum.hpp"
#include "data/samples.hpp"
#include "engine/expert_loads.hpp"
#include "engine/loss.hpp"
#include "model/unit.hpp"
#include "ops/device.hpp"
#include "ops/stream.hpp"
#include "plan/plan.hpp"

namespace lockstep::engine {

// Writes sample 0, 1, 2, ... of a split, with all its ids inside the vocabulary.
using ReadSample = std::function<void(Index number, const data::Sample& sample)>;

// The log-probabilities of a pair's replies.
struct PairScore {
  Index pair;
  float chosen, rejected;
};

// Sample `number` of `count`, in `words` that hold one field of them all after another.
data::Sample sample_in(std::span<std::int32_t> words, const model::Objective::FieldSizes& sizes, Index count,
                       Index number);

// This rank's micro-batches of one global batch: their samples going in, and their losses coming out.
class Batches {
 public:
  Batches(const comm::Axes& axes, const Job& job, const plan::Plan& plan);

  // DPO's log-probabilities, [the pairs' numbers, 2], which must stay where they are. Until then they are 0.
  void set_reference(std::span<const float> reference) { reference_ = reference; }

  // A last micro-batch that `samples` do not fill is padded with samples that do not count. So is a sample
  // that cannot be read, until loss_of stops all ranks. Samples that branch need `by_target`, which is
  // model::MicroBatch's. With `replica`, it takes that data-parallel rank's micro-batches for its own.
  void load(const ReadSample& read, Range samples, bool by_target = false, std::optional<int> replica = {});

  const plan::BatchPlan& batch_plan() const { return batch_plan_; }
  // The backward pass starts from loss_scale / (the tokens of a micro-batch). In a round that this rank sits
  // out it has no fields.
  model::MicroBatch micro_batch(Index round, bool training, double loss_scale) const;

  // The metrics, the targets, and the ranks that could not read a sample.
  using Totals = std::array<ExactSum, model::Objective::kMostMetrics + 2>;
  Totals own_totals();
  // Collective, with the sum of all ranks' totals. Throws the error of the first rank that had one.
  Loss loss_of(const Totals& totals) const;
  // Collective: of the micro-batches that have just been computed.
  const std::vector<LayerLoad>& add_up_loads() { return loads_.add_up(my_rounds()); }
  // Collective, after loss_of. These two allocate.
  void append_target_losses(std::vector<float>& losses) const;
  std::vector<PairScore> gather_scores() const;

 private:
  // Of a micro-batch.
  struct Counts {
    Index targets = 0;
    Index pairs = 0;
    Index window = 0;
  };

  Index my_rounds() const { return ceil_div(batch_plan_.micro_batches - ranks_.rank(), batch_plan_.ranks); }
  Index first_sample_of(Index round) const {
    return first_sample_ + batch_plan_.micro_batch_of(round, replica_) * samples_;
  }
  Range place_of(Index round, model::Field field) const;
  std::span<std::int32_t> words_of(Index round, model::Field field);
  const float* metric_of(Index round, Index metric) const {
    return &metrics_[(round * metric_count_ + metric) * targets_];
  }
  // Of the ranks that share a micro-batch, it is the one that tells of its losses.
  bool has_losses() const {
    return axes_.pipeline().rank() == axes_.pipeline().size() - 1 && axes_.tensor().is_root();
  }
  // The last stage's values, of each data-parallel rank in turn.
  template <class T>
  std::vector<T> gather(const std::vector<T>& mine) const;
  Index gather_targets(Index round);
  Index list_pairs(Index round, Index counted);
  Index window_of(Index round);

  const comm::Axes& axes_;
  const comm::Communicator& ranks_;  // data-parallel
  const model::Objective& objective_;
  plan::BatchPlan batch_plan_;
  Index samples_;  // in a micro-batch
  Index targets_;  // likewise
  model::Objective::FieldSizes sizes_;
  Index sample_words_;
  Index metric_count_;
  bool is_on_cpu_;
  Index first_sample_ = 0;
  int replica_ = 0;
  bool by_target_ = false;
  ops::PinnedVector<std::int32_t> words_;  // [rounds, fields, samples, the field's words]
  ops::PinnedVector<float> metrics_;       // [rounds, metrics, targets]
  ops::Allocation device_words_, device_metrics_;
  ops::Event losses_arrived_;
  std::span<const float> reference_;
  std::vector<Counts> counts_;  // [rounds]
  ExpertLoads loads_;
  std::exception_ptr unreadable_;
};

}  // namespace lockstep::engine
