#include <algorithm>
#include <cmath>

#include "core/quantity.hpp"
#include "input/sections.hpp"
#include "input/values.hpp"
#include "megatron/rules.hpp"
#include "plan/batch_sizes.hpp"

namespace lockstep::megatron {
namespace {

Index size_of(const Draft& draft, std::string_view key) {
  const Assignment* size = draft.find(key);
  return size != nullptr ? input::parse_count(size->value) : 1;
}

// DeepSpeed's rule: the global batch is the micro-batch, times the accumulation, times the ranks.
void check_accumulation(Rules& rules, const Item& accumulation) {
  const TrainSettings& train = rules.draft.job().train;
  const Index of_a_rank = train.micro_batch * accumulation.count();
  if (of_a_rank * rules.data_ranks() == train.global_batch) return;
  // The job may go on in another allocation, and its input may be printed outside any.
  if (!rules.resumed.empty() || (rules.given.is_on("--print-input") && train.global_batch % of_a_rank == 0)) {
    return rules.draft.note("{} does not fit {}; the global batch stays {}", accumulation.citation,
                            counted(rules.data_ranks(), "rank"), train.global_batch);
  }
  accumulation.refuse(
      fmt::format("makes a batch of {} from micro-batches of {} on {}, which contradicts {}; make them "
                  "agree, or remove it",
                  of_a_rank * rules.data_ranks(), train.micro_batch, counted(rules.data_ranks(), "rank"),
                  rules.draft.find("train.global_batch")->citation));
}

void translate_rampup(Rules& rules, const Item& rampup) {
  if (rampup.values.size() != 3)
    rampup.refuse("is not three numbers; give the first batch, the increment, and the ramp's samples");
  rules.draft.set("train.rampup_start", rampup.values[0], rampup);
  rules.draft.set("train.rampup_increment", rampup.values[1], rampup);
  rules.draft.set("train.rampup_samples", rampup.values[2], rampup);
}

// The ramp-up may come from overrides, whose defaults the draft does not fill in.
Index steps_in_samples(const Draft& draft, Index samples) {
  TrainSettings settings = draft.job().train;
  if (!draft.has("train.rampup_increment")) settings.rampup.increment = settings.micro_batch;
  input::check_rampup(settings);
  return plan::BatchSizes(settings).steps_in(samples);
}

// Under DeepSpeed only the JSON counts, and scripts keep flags such as --loss-scale 12 that would do harm.
void translate_scale_flag(Rules& rules, std::string_view name, std::string_view key) {
  const Item* flag = rules.given.find(name);
  if (flag == nullptr || !rules.with_deepspeed()) return rules.draft.pass_on(flag, key);
  const auto saved = rules.resumed.find(key);
  if (!rules.draft.has(key) && saved != rules.resumed.end() &&
      input::parse_real(saved->second) == flag->real())
    return rules.draft.pass_on(flag, key);  // a run goes on as it began
  rules.draft.note("{} has no effect, as under DeepSpeed; the JSON's fp16 block sets the loss scale",
                   flag->citation);
}

}  // namespace

Index Rules::tensor_ranks() const { return size_of(draft, "parallel.tensor"); }

Index Rules::data_ranks() const {
  return std::max<Index>(1, ranks / (tensor_ranks() * size_of(draft, "parallel.pipeline")));
}

void Rules::translate_batch() {
  const TrainSettings& train = draft.job().train;
  const Item* accumulation = given.find("gradient_accumulation_steps");
  const Index rounds = accumulation != nullptr ? accumulation->count_within(1, 1 << 20) : 1;
  // Sizes that follow from the number of ranks are those of the run's first job.
  const auto derive = [&](const char* key, Index size) {
    if (draft.has(key)) return;
    const auto saved = resumed.find(key);
    draft.otherwise(key, saved != resumed.end() ? saved->second : std::to_string(size));
    if (size_of(draft, key) != size)
      draft.note("{} stays {}, as in the checkpoint; this job's ranks would make it {}", key, saved->second,
                 size);
  };
  const bool can_derive = draft.has("train.global_batch") && with_deepspeed();
  if (!can_derive && !require("train.micro_batch", "--micro-batch-size")) return;
  derive("train.micro_batch", std::max<Index>(1, train.global_batch / (rounds * data_ranks())));
  derive("train.global_batch", train.micro_batch * rounds * data_ranks());
  if (accumulation != nullptr) check_accumulation(*this, *accumulation);
}

void Rules::translate_length() {
  if (const Item* samples = given.find("--train-samples")) {
    if (const Item* other = given.find("--train-iters --lr-decay-iters"))
      other->refuse(fmt::format("does not go with {}; count in iterations or in samples", samples->citation));
    if (!draft.has("train.micro_batch") || !draft.has("train.global_batch")) return;
    if (const Item* rampup = given.find("--rampup-batch-size")) translate_rampup(*this, *rampup);
    const Index steps = steps_in_samples(draft, samples->count_within(1, input::kMostRunTokens));
    if (steps == 0) samples->refuse("is less than one global batch; raise it");
    draft.set("train.steps", steps, *samples);
    draft.pass_on(samples, "data.order_samples");
  } else if (const Item* other = given.find("--rampup-batch-size --lr-decay-samples")) {
    if (!given.has_written("--train-samples"))
      other->refuse("counts samples; give the length of the run as --train-samples");
  }
  require("train.steps", "--train-iters --train-samples");

  if (const Item* batches = given.find("--eval-iters"); batches != nullptr && batches->count() == 0) {
    draft.replace("train.eval_every", "0", batches->citation);
  } else {
    draft.pass_on(batches, "train.eval_batches");
    draft.otherwise("train.eval_batches", 100);
  }
}

void Rules::translate_precision() {
  for (const auto& [block, precision] :
       {std::pair<std::string, std::string>{"fp16", "fp16"}, {"bf16", "bf16"}, {"bfloat16", "bf16"}}) {
    const Item* enabled = given.find(block + ".enabled");
    const Item* flag = given.find("--" + precision);
    if (enabled == nullptr) continue;
    if (enabled->is_on()) draft.set("train.precision", precision, *enabled);
    if (!enabled->is_on() && flag != nullptr)
      enabled->refuse(fmt::format("contradicts {}; make them agree, or remove one", flag->citation));
  }
  const bool scales = draft.job().train.precision == Precision::fp16;
  if (const Item* power = given.find("fp16.initial_scale_power"); power != nullptr && scales)
    draft.set("train.initial_loss_scale", std::exp2(power->count_within(0, 64)), *power);
  translate_scale_flag(*this, "--loss-scale", "train.loss_scale");
  translate_scale_flag(*this, "--initial-loss-scale", "train.initial_loss_scale");
  translate_scale_flag(*this, "--min-loss-scale", "train.min_loss_scale");
  translate_scale_flag(*this, "--loss-scale-window", "train.loss_scale_window");
  translate_scale_flag(*this, "--hysteresis", "train.hysteresis");
  if (scales) draft.otherwise("train.initial_loss_scale", std::exp2(with_deepspeed() ? 16 : 32));
}

}  // namespace lockstep::megatron
